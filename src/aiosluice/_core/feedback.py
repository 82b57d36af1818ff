"""What a server said or showed: as one reply tells it, and as each meter takes it in."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import Literal, NamedTuple


class Reading(NamedTuple):
    """What a reply's headers say about one of the server's limits."""

    unit: str
    remaining: float
    limit: float | None = None
    reset: float | None = None  # seconds from now
    window: float | None = None  # the limit's period in seconds, if it is known
    refills: bool = False  # `reset` is the time until full, and so no retry delay
    bucket: str | None = None  # the server's name for this limit, where routes have different ones
    dated: bool = False  # the server gave `reset` as a point in time


class Feedback(NamedTuple):
    """What came of one request."""

    result: Literal[
        "accepted",  # a status below 500 that the caller gets as it is
        "refused",  # for a limit of the server's
        "failed",  # any other reply
        "silent",  # no reply came
    ]
    readings: Sequence[Reading] = ()
    pause: float | None = None  # seconds for which calls must wait
    pause_of: Literal[
        "all",
        "slots",  # only calls that need this one's slots
        "route",  # only calls in this one's named bucket
    ] = "all"


# The updates below each go to one meter. `mark` is that of the grant which the server answered.


class Remaining(NamedTuple):
    """The server said what remains."""

    mark: float
    remaining: float
    reset: float
    limit: float  # 0 if it did not say
    unpinned: float = 0  # the call's amount, if its window began with this reply


class Answered(NamedTuple):
    """The server answered without saying what remains. A success allows one more call at a time."""

    mark: float
    success: bool


class Pause(NamedTuple):
    """After it, one call probes the server, and the rest follow by doubling."""

    seconds: float


class Resume(NamedTuple):
    """End the doubling: learned figures take its place. A pause still runs its course."""


class Spent(NamedTuple):
    """What became of an amount that was reserved of a bucket or a server meter."""

    reserved: float
    used: float
    age: float = 0  # seconds since the server counted it


class Counted(NamedTuple):
    """A learned window holds this much from before it was learned."""

    amount: float
    age: float


class Restrict(NamedTuple):
    """Keep under these figures, which were learned from refusals. They replace the earlier ones."""

    allowed: float = inf  # units in the window
    window: float = 0  # for a server meter, which has none of its own
    pace: float = inf  # units a second
    in_flight: float = inf
    lesson: str = ""  # how the figures came about, for whichever process revises them next


Update = Remaining | Answered | Pause | Resume | Spent | Counted | Restrict
