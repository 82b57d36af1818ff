"""The retry decision, as a table."""

import pytest

from aiosluice import Retry
from aiosluice._http.retry import Decision, Streak, decide

USUAL = {"failures": 1, "safe": True, "can_retry": True, "asked": None, "streak": Streak()}
OUTAGE = Streak(calls=5)


@pytest.mark.parametrize(
    ("verdict", "facts", "decision"),
    [
        ("spent", {}, Decision("raise")),
        ("oversized", {}, Decision("raise")),
        # One call's failure is its own affair.
        ("unavailable", {}, Decision("retry", 1)),
        ("unavailable", {"failures": 4}, Decision("retry", 8)),
        ("unavailable", {"failures": 5}, Decision("raise", 16)),
        ("unavailable", {"safe": False}, Decision("retry", 1)),
        ("unavailable", {"can_retry": False}, Decision("raise", 1)),
        ("failed", {}, Decision("retry", 1)),
        ("failed", {"safe": False}, Decision("return", 1)),
        ("failed", {"safe": False, "failures": 5}, Decision("return", 16)),
        # Five calls' failures, or a wait that the server asks for, are everyone's.
        ("unavailable", {"streak": OUTAGE}, Decision("retry", 1, "all")),
        ("failed", {"streak": OUTAGE, "safe": False}, Decision("return", 1, "all")),
        ("unavailable", {"streak": Streak(5, pauses=9)}, Decision("retry", 8, "all")),
        ("unavailable", {"asked": 7}, Decision("retry", 7, "all")),
        # So is any refusal for rate.
        ("throttled", {}, Decision("retry", 1, "all")),
        ("throttled", {"streak": Streak(1, pauses=9)}, Decision("retry", 30, "all")),
        ("throttled", {"can_retry": False}, Decision("raise", 1, "all")),
        ("throttled", {"failures": 3}, Decision("retry", 1, "all", loses_place=True)),
        # A wait that was too short grows, by no more than it was.
        ("throttled", {"asked": 10}, Decision("retry", 10, "all")),
        ("throttled", {"asked": 10, "streak": Streak(1, 3, 10)}, Decision("retry", 30, "all")),
        ("throttled", {"asked": 59, "streak": Streak(1, 2, 1)}, Decision("retry", 60, "all")),
        ("throttled", {"asked": 1, "streak": Streak(1, 2, 59)}, Decision("retry", 2, "all")),
        ("throttled", {"asked": 0.01, "streak": Streak(1, 3, 0.01)}, Decision("retry", 2, "all")),
        ("throttled", {"asked": 600, "streak": Streak(1, 2, 600)}, Decision("retry", 900, "all")),
        # Want of a job slot holds back submits only.
        ("crowded", {"failures": 0}, Decision("retry", 1, "slots")),
        ("crowded", {"failures": 0, "asked": 5}, Decision("retry", 5, "slots")),
    ],
)
def test_decision(verdict, facts, decision):
    assert decide(verdict, **USUAL | facts, retry=Retry(), chance=0) == decision
