"""The retry decision, as a table."""

import pytest

from aiosluice import Retry
from aiosluice._http.retry import Decision, Streak, Tries, decide

USUAL = {"tries": Tries(1, 1), "safe": True, "can_retry": True, "asked": None, "streak": Streak()}
PROBE = Retry(probe=True)
OUTAGE = Streak(calls=5)


@pytest.mark.parametrize(
    ("verdict", "facts", "decision"),
    [
        ("spent", {}, Decision("raise")),
        ("oversized", {}, Decision("raise")),
        # One call's failure is its own affair.
        ("unavailable", {}, Decision("retry", 1)),
        ("unavailable", {"tries": Tries(4, 4)}, Decision("retry", 8)),
        ("unavailable", {"tries": Tries(5, 5)}, Decision("raise", 16)),
        ("unavailable", {"safe": False}, Decision("retry", 1)),
        ("unavailable", {"can_retry": False}, Decision("raise", 1)),
        ("failed", {}, Decision("retry", 1)),
        ("failed", {"safe": False}, Decision("return", 1)),
        ("failed", {"safe": False, "tries": Tries(5, 5)}, Decision("return", 16)),
        # Five calls' failures, or a wait that the server asks for, are everyone's.
        ("unavailable", {"streak": OUTAGE}, Decision("retry", 1, "all")),
        ("failed", {"streak": OUTAGE, "safe": False}, Decision("return", 1, "all")),
        ("unavailable", {"streak": Streak(5, pauses=9)}, Decision("retry", 8, "all")),
        ("unavailable", {"asked": 7}, Decision("retry", 7, "all")),
        # So is any refusal for rate.
        ("throttled", {}, Decision("retry", 1, "all")),
        ("throttled", {"streak": Streak(1, pauses=9)}, Decision("retry", 30, "all")),
        ("throttled", {"can_retry": False}, Decision("raise", 1, "all")),
        ("throttled", {"tries": Tries(3, 3)}, Decision("retry", 1, "all", loses_place=True)),
        # A wait that was too short grows, by no more than it was.
        ("throttled", {"asked": 10}, Decision("retry", 10, "all")),
        ("throttled", {"asked": 10, "streak": Streak(1, 3, 10)}, Decision("retry", 30, "all")),
        ("throttled", {"asked": 59, "streak": Streak(1, 2, 1)}, Decision("retry", 60, "all")),
        ("throttled", {"asked": 1, "streak": Streak(1, 2, 59)}, Decision("retry", 2, "all")),
        ("throttled", {"asked": 0.01, "streak": Streak(1, 3, 0.01)}, Decision("retry", 2, "all")),
        ("throttled", {"asked": 600, "streak": Streak(1, 2, 600)}, Decision("retry", 900, "all")),
        # The evidence times a probe only where no wait was named and the vendor has no rule.
        ("throttled", {"probe_in": 0.1}, Decision("retry", 1, "all")),
        ("throttled", {"probe_in": 0.1, "retry": PROBE}, Decision("retry", 0.1, "all")),
        ("throttled", {"probe_in": 99, "retry": PROBE}, Decision("retry", 30, "all")),
        ("throttled", {"probe_in": 1, "retry": PROBE, "asked": 7}, Decision("retry", 7, "all")),
        # A call that alone keeps being refused holds nobody else up.
        ("throttled", {"tries": Tries(5, 1, 4), "retry": PROBE}, Decision("retry", 2)),
        # Want of a job slot holds back submits only.
        ("crowded", {"tries": Tries(0, 0)}, Decision("retry", 1, "slots")),
        ("crowded", {"tries": Tries(0, 0), "asked": 5}, Decision("retry", 5, "slots")),
    ],
)
def test_decision(verdict, facts, decision):
    assert decide(verdict, **USUAL | {"retry": Retry()} | facts, chance=0) == decision


@pytest.mark.parametrize(
    ("before", "verdict", "fact", "after"),
    [
        (Tries(), "throttled", "window_open", Tries(1, 1)),
        (Tries(), "throttled", "count_was_lost", Tries(1, 0)),
        (Tries(), "crowded", None, Tries(1, 0)),
        (Tries(1, 1), "throttled", None, Tries(2, 2)),
        (Tries(1, 1), "throttled", "window_open", Tries(2, 1)),
        (Tries(1, 1), "throttled", "others_passed", Tries(2, 1, 1)),
        (Tries(10, 1, 9), "throttled", "others_passed", Tries(11, 2, 10)),
        (Tries(1, 1), "unavailable", "others_passed", Tries(2, 2)),
    ],
)
def test_which_attempts_count(before, verdict, fact, after):
    facts = {name: name == fact for name in ("others_passed", "window_open", "count_was_lost")}
    assert before.after(verdict, **facts) == after
