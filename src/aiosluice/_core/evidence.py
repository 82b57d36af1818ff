"""The calls that a server has accepted lately, and which window would explain its refusal."""

from __future__ import annotations

from bisect import bisect_right, insort
from math import inf
from operator import attrgetter
from typing import NamedTuple

from .quota import Seen

# The periods that people configure. A limit with any other is learned as an even pace.
ROUND_WINDOWS = (
    *(0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 15, 20, 30),
    *(60, 120, 300, 600, 900, 1800, 3600),
)
MOST_SAMPLES = 2048
FULL = 0.97  # of the most that a window has ever held

_time = attrgetter("at")


class Sample(NamedTuple):
    """An accepted call. The totals are those of all processes, just before it was sent."""

    at: float  # about when the server counted it
    requests: float
    tokens: float


class FullWindow(NamedTuple):
    """A period in which the server had accepted as much as it ever has."""

    seconds: float
    requests: float
    tokens: float
    began: float  # with its first call

    @property
    def frees_at(self) -> float:
        return self.began + 1.01 * self.seconds + 0.002


class AcceptedCalls:
    def __init__(self) -> None:
        self._samples: list[Sample] = []  # in order of time

    def __bool__(self) -> bool:
        return bool(self._samples)

    def add(self, sample: Sample) -> None:
        samples = self._samples
        if len(samples) == MOST_SAMPLES:  # thin out the older half
            samples[: MOST_SAMPLES // 2] = samples[: MOST_SAMPLES // 2 : 2]
        if samples and sample.at < samples[-1].at:
            insort(samples, sample, key=_time)
        else:
            samples.append(sample)

    def full_window(
        self, at: float, totals: Seen, longer_than: float, before: float = inf
    ) -> FullWindow | None:
        """The shortest round window that was full at this time, when the totals were these."""
        samples = [sample for sample in self._samples if sample.at < before]
        times = [sample.at for sample in samples]
        field = "tokens" if totals.tokens else "requests"
        total = getattr(totals, field)
        earlier = [min(getattr(sample, field), total) for sample in samples]
        for seconds in ROUND_WINDOWS:
            first = bisect_right(times, at - seconds)
            if seconds <= longer_than or first == len(times):
                continue
            after = [*earlier[1:], total]
            starts = (bisect_right(times, time - seconds) for time in times)
            most = max(end - earlier[start] for start, end in zip(starts, after, strict=True))
            if total - earlier[first] >= FULL * most > 0:
                began, requests, tokens = samples[first]
                return FullWindow(
                    seconds, totals.requests - requests, totals.tokens - tokens, began
                )
        return None
