"""What one process has seen of a server's limit: the calls it accepted, and when it refused."""

from __future__ import annotations

from bisect import insort
from dataclasses import dataclass
from math import inf
from operator import attrgetter
from typing import NamedTuple

# The periods that people configure.
ROUND_WINDOWS = (1, 2, 3, 5, 10, 15, 20, 30, 60, 120, 300, 600, 900, 1800, 3600)
# Those that are worth two probes each. A limit with another period is learned as an even pace.
TESTED_WINDOWS = tuple(seconds for seconds in ROUND_WINDOWS if seconds not in (3, 20))
NEARLY = 0.92  # of a window: a refusal this late shows that it is no shorter
LEAST_BURST = 5  # calls; a window of fewer is learned as a pace
SHORTEST_WAIT = 0.02  # seconds
PROBE_SPACING = 0.25  # of the time for which the limit has been full
MOST_SAMPLES = 512


@dataclass(slots=True)
class Sample:
    """An accepted call, or several old ones."""

    sent: float
    at: float  # about when the server counted it
    earlier: float  # how many calls all processes had sent by then, without the refused ones
    requests: float = 1
    tokens: float = 0  # set once the server has reported its usage


class Fill(NamedTuple):
    """The calls that used up the limit, since the server last had a rest. Of all processes."""

    began: float
    requests: float
    tokens: float
    samples: list[Sample]  # this process's part


@dataclass
class Block:
    """A time in which the server refused. It ends when a later call is accepted.

    That call must take the total of tokens higher, or it only used what another gave back.
    Times are those at which calls were sent.
    """

    began: float
    until: float  # it is known to have lasted this long
    paused_at: float = -inf  # a call sent before this was in flight at the latest pause
    pauses: int = 0
    refusals: int = 0
    asked: float = 0  # the wait that the server last asked for
    in_flight: float = inf  # the fewest calls that were left in flight after a refusal
    tokens: float = inf  # the lowest total at which a call was refused, its own tokens included
    overloaded: bool = True  # every refusal was a 503, so this may be an outage

    @property
    def seconds(self) -> float:
        return self.until - self.began

    def add(self, sent: float, now: float, asked: float, overloaded: bool) -> None:
        self.refusals += 1
        self.overloaded &= overloaded
        if sent >= self.paused_at:
            self.paused_at, self.pauses, self.asked = now, self.pauses + 1, asked
            self.until = sent + max(0, asked - 1)  # servers round a wait up to whole seconds


class AcceptedCalls:
    def __init__(self) -> None:
        self._samples: list[Sample] = []  # in order of time

    def add(self, sample: Sample) -> None:
        samples = self._samples
        if len(samples) == MOST_SAMPLES:
            self._halve_older()
        if samples and sample.at < samples[-1].at:
            insort(samples, sample, key=attrgetter("at"))
        else:
            samples.append(sample)

    def _halve_older(self) -> None:
        older = self._samples[: MOST_SAMPLES // 2]
        for first, second in zip(older[::2], older[1::2], strict=True):
            first.requests += second.requests
            first.tokens += second.tokens
        self._samples[: len(older)] = older[::2]

    def fill(self, block: Block, end: float, total: float, latency: float) -> Fill | None:
        """The calls since the last gap that is long beside the time from that gap to `end`.

        `total` is how many calls all processes have sent, without the refused ones.
        """
        samples = self._samples
        if not samples:
            return None
        first = len(samples) - 1
        while first:
            gap, since = samples[first].at - samples[first - 1].at, end - samples[first].at
            rested = gap > max(since / 4, 2 * latency, SHORTEST_WAIT)
            if rested and samples[first].sent <= block.began:
                break
            first -= 1
        ours = samples[first:]
        requests = sum(sample.requests for sample in ours)
        everyones = max(requests, total - min(sample.earlier for sample in ours))
        tokens = sum(sample.tokens for sample in ours) * everyones / requests
        return Fill(ours[0].at, everyones, tokens, ours)

    def size(self) -> float:
        """The mean tokens of the last calls; 0 if none has been told."""
        sizes = [s.tokens / s.requests for s in self._samples[-64:] if s.tokens]
        return sum(sizes) / len(sizes) if sizes else 0

    def pace(self, calls: float, end: float, total: float) -> float:
        """Calls a second, over at least so many before the one that was sent at `end`."""
        enough = (s for s in reversed(self._samples) if total - s.earlier >= calls and s.sent < end)
        sample = next(enough, None)
        return (total - sample.earlier) / (end - sample.sent) if sample else 0


def next_probe(block: Block, fill: Fill | None, first_wait: float, now: float) -> float:
    """The wait before trying again.

    It doubles, up to a share of the time since the limit began to fill: the more calls filled it,
    the more a late probe would cost. One probe goes just before a round window would have room,
    and one just after.
    """
    wait: float = first_wait * 2.0 ** min(block.pauses - 1, 60)
    if fill is None:
        return min(wait, max(2 * first_wait, PROBE_SPACING * (now - block.began)))
    held = now - min(fill.began, block.began)
    wait = min(
        wait, max(2 * first_wait, held * min(1, max(PROBE_SPACING, LEAST_BURST / fill.requests)))
    )
    if fill.requests >= LEAST_BURST:
        for window in TESTED_WINDOWS:
            for due in (NEARLY + 0.02) * window, 1.005 * window:
                if fill.began + due > now and now - block.began > window / 5:
                    left = fill.began + due - now
                    return left if left < 1.3 * wait else wait
    return wait


def window_of(block: Block, fill: Fill, recovered: float) -> float | None:
    """The round window that the server waited out, from the beginning of the fill."""
    held, free = block.until - fill.began, recovered - fill.began
    if fill.requests < LEAST_BURST:
        return None
    for window in ROUND_WINDOWS if block.asked else TESTED_WINDOWS:
        if recovered - block.began < window / 5:
            break
        if block.asked:  # a fixed window may have begun a second before the fill, as we waited
            fits = held < window <= 1.02 * free
        else:
            fits = NEARLY * window <= held < window and 0.98 * window <= free <= 1.1 * window
        if fits:
            return window
    return None
