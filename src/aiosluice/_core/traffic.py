"""What one process has seen of a server's replies lately. Times are on its own clock."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass
from math import inf
from operator import attrgetter
from typing import NamedTuple

DENSE, RECENT = 3, 8  # so many refusals among so many replies are no accident
SHORTEST_REST = 0.02  # seconds
MOST_SAMPLES, MOST_TIMES = 512, 64
MOST_UNSEEN = 1000  # calls of other processes that may be taken for one burst

_at = attrgetter("at")


@dataclass(slots=True)
class Sample:
    """An accepted call, or several old ones."""

    sent: float
    at: float  # about when the server counted it
    earlier: float  # how many calls all processes had sent by then, without the refused ones
    requests: float = 1
    tokens: float = 0  # set once the server has reported its usage


class Fill(NamedTuple):
    """The calls that used up the limit since the server last had a rest, of all processes."""

    began: float
    requests: float
    tokens: float
    samples: list[Sample]  # this process's part

    @property
    def nearly_done(self) -> float:
        """When all but a last trickle of its calls had been made."""
        return self.samples[len(self.samples) * 19 // 20].at

    def lag(self, tokens: float) -> float:
        """How long it took to use so many. A window frees them that much after its first call."""
        for sample in self.samples:
            tokens -= sample.tokens
            if tokens <= 0:
                return sample.at - self.began
        return 0


class Traffic:
    def __init__(self) -> None:
        self.latency = 0.0  # of recent accepted calls; 0 if there has been none
        self.most_in_flight = 0.0  # that the server has accepted together
        self._samples: list[Sample] = []  # in order of `at`
        self._recent: deque[bool] = deque(maxlen=RECENT)  # True for a refusal
        # When the last replies of each kind came.
        self._accepted: deque[float] = deque([-inf], maxlen=MOST_TIMES)
        self._refused: deque[float] = deque([-inf], maxlen=MOST_TIMES)

    def note_accepted(self, sent: float, in_flight: float, now: float) -> None:
        self.latency += (now - sent - self.latency) / (4 if self.latency else 1)
        self._recent.append(False)
        self._accepted.append(now)
        if sent > self._refused[-1]:  # so none of those beside it was about to be refused
            self.most_in_flight = max(self.most_in_flight, in_flight)

    def note_refused(self, now: float) -> None:
        self._recent.append(True)
        self._refused.append(now)

    def forget_refusals(self) -> None:
        self._recent.clear()

    def add(self, sample: Sample) -> None:
        samples = self._samples
        if len(samples) == MOST_SAMPLES:
            self._halve_older()
        if samples and sample.at < samples[-1].at:
            insort(samples, sample, key=_at)
        else:
            samples.append(sample)

    def _halve_older(self) -> None:
        older = self._samples[: MOST_SAMPLES // 2]
        for first, second in zip(older[::2], older[1::2], strict=True):
            first.requests += second.requests
            first.tokens += second.tokens
        self._samples[: len(older)] = older[::2]

    @property
    def recent_refusals(self) -> int:
        """Among the last `RECENT` replies."""
        return sum(self._recent)

    def accepted_since(self, time: float) -> int:
        return sum(at > time for at in self._accepted)

    def refused_since(self, time: float) -> int:
        return sum(at > time for at in self._refused)

    def fill(self, full_at: float, end: float, total: float) -> Fill | None:
        """The calls since the server's last rest before `full_at`.

        `total` is how many calls all processes have sent, without the refused ones.
        """
        samples = self._samples
        later = (i for i in range(len(samples) - 1, 0, -1) if samples[i].sent <= full_at)
        first = next((i for i in later if self._follows_rest(i, end)), 0)
        ours = samples[first:]
        unseen = min((sample.earlier for sample in ours), default=total)
        requests = sum(sample.requests for sample in ours)
        everyones = max(requests, total - unseen)
        if first == 0 and unseen > everyones:  # other processes made most before this one began
            began, calls = min([full_at, *(sample.at for sample in ours)]), unseen + everyones
            burst = Fill(began, calls, 0, [Sample(began, began, 0, calls)])
            return burst if unseen <= MOST_UNSEEN else None
        if not ours:
            return None
        tokens = sum(sample.tokens for sample in ours) * everyones / requests
        return Fill(ours[0].at, everyones, tokens, ours)

    def _follows_rest(self, index: int, end: float) -> bool:
        """A rest is long beside the time from it until `end`, and more than a trickle follows."""
        samples, at = self._samples, self._samples[index].at
        if at - samples[index - 1].at <= max(SHORTEST_REST, 2 * self.latency, (end - at) / 4):
            return False
        before = index - bisect_left(samples, at - 4 * (end - at), key=_at)
        return len(samples) - index >= before / 8

    def usual_tokens(self) -> float:
        """Of the last calls; 0 if the server has reported none."""
        sizes = [s.tokens / s.requests for s in self._samples[-MOST_TIMES:] if s.tokens]
        return sum(sizes) / len(sizes) if sizes else 0

    def pace(self, calls: float, end: float, total: float) -> float:
        """Calls a second, over at least so many before the one that was sent at `end`."""
        enough = (s for s in reversed(self._samples) if total - s.earlier >= calls and s.sent < end)
        sample = next(enough, None)
        return (total - sample.earlier) / (end - sample.sent) if sample else 0
