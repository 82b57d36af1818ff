"""What a server said or showed: as one reply tells it, and as each meter takes it in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple


class Reading(NamedTuple):
    """What a reply's headers say about one of the server's limits."""

    unit: str
    remaining: float
    limit: float | None = None
    reset: float | None = None  # seconds from now
    window: float | None = None  # the limit's period in seconds, if it is known
    refills: bool = False  # `reset` is the time until full, and so no retry delay


class Feedback(NamedTuple):
    """What came of one request."""

    result: Literal[
        "accepted",  # a status below 400
        "rejected",  # a 4xx that the caller gets as it is
        "failed",  # any other reply
        "silent",  # no reply came
    ]
    readings: Sequence[Reading] = ()
    pause: float | None = None  # seconds for which no call may go
    slots_pause: float | None = None  # the same, but only for calls that need this one's slots


# The updates below each go to one meter. `mark` is that of the grant which the server answered.


class Remaining(NamedTuple):
    """The server said what remains."""

    mark: float
    remaining: float
    reset: float
    limit: float  # 0 if it did not say


class Answered(NamedTuple):
    """The server answered without saying what remains: allow `more` calls at a time."""

    mark: float
    more: float


class Pause(NamedTuple):
    seconds: float


class Shrink(NamedTuple):
    """Use only this share of the limit, and grow back from there."""

    share: float


Update = Remaining | Answered | Pause | Shrink
