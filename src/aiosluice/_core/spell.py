"""A spell is a time in which the server refuses. When to probe it, and what its length shows."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from .traffic import Fill

# The periods that people configure.
ROUND_WINDOWS = (1, 2, 3, 5, 10, 15, 20, 30, 60, 120, 300, 600, 900, 1800, 3600)
# Those that are worth two probes each. A limit with another period is learned as an even pace.
PROBED_WINDOWS = tuple(seconds for seconds in ROUND_WINDOWS if seconds not in (3, 20))
NEARLY = 0.92  # of a window: a refusal this late shows that it is no shorter
LEAST_BURST = 5  # calls; a window of fewer is learned as a pace
LEAST_SPELL = 0.2  # of a window; a shorter spell may have ended on time by chance
LATE_PROBE = 5.0  # seconds after a pause; a later call was not waiting for its end
PROBE_SPACING = 0.25  # of the time since the limit began to fill


class Refusal(NamedTuple):
    sent: float
    replied: float
    resumed: float  # a call that was sent before this was admitted before the refusal
    asked: float  # the wait that the server asked for, or 0
    size: float  # the tokens that the call reserved
    # The totals of all processes when it was sent:
    requests: float  # without any that were refused
    tokens: float  # with its own


class Spell:
    """Calls that were in flight together and refused cause one pause. The first stands for all."""

    def __init__(self) -> None:
        self.pauses: list[Refusal] = []  # never empty after the first `add`
        self.refusals = 0
        self.in_flight = inf  # the fewest calls that were left in flight after a refusal
        self.overloaded = True  # every refusal was a 503, so this may be an outage

    def add(self, refusal: Refusal, overloaded: bool) -> None:
        self.refusals += 1
        self.overloaded &= overloaded
        if not self.pauses or refusal.sent >= self.last.resumed:
            self.pauses.append(refusal)

    def pause(self, until: float) -> None:
        if self.last.resumed == self.last.replied:
            self.pauses[-1] = self.last._replace(resumed=until)

    @property
    def began(self) -> float:
        return self.pauses[0].sent

    @property
    def last(self) -> Refusal:
        return self.pauses[-1]

    @property
    def until(self) -> float:
        """It is known to have lasted this long. Servers round a wait up to whole seconds."""
        return self.last.sent + max(0, self.last.asked - 1)

    @property
    def seconds(self) -> float:
        return self.until - self.began

    def end_at(self, sent: float, tokens: float, *, in_order: bool) -> bool:
        """End it, if a call that was accepted shows that the server has made new room.

        A call of the burst that was refused shows nothing, unless calls arrive `in_order`. Nor does
        one that only used the tokens which another call gave back.
        """
        before = [p for p in self.pauses if (p.sent < sent if in_order else p.resumed <= sent)]
        if not before or tokens < before[-1].tokens:
            return False
        self.pauses = before
        return True

    def was_abandoned(self, sent: float, interval: float) -> bool:
        """Whether a call came too late to be a probe. Its turn may have taken `interval`."""
        resumed = self.last.resumed
        return sent - resumed > max(LATE_PROBE, 2 * interval, resumed - self.began)

    def had_ended_before(self, refusal: Refusal) -> bool:
        """Whether calls have got through since the last pause, though they are not answered yet."""
        passed = refusal.requests > self.pauses[0].requests
        more_tokens = refusal.tokens - refusal.size >= self.last.tokens
        return refusal.sent >= self.last.resumed and passed and more_tokens

    def next_probe(self, fill: Fill | None, first_wait: float, now: float) -> float:
        """The wait before trying again.

        It doubles, up to a share of the time since the limit began to fill: the more calls filled
        it, the more a late probe would cost. One probe goes just before a round window would have
        room, and one just after.
        """
        spacing = min(1, max(PROBE_SPACING, LEAST_BURST / fill.requests if fill else 0))
        longest = max(
            2 * first_wait, spacing * (now - min(self.began, fill.began if fill else inf))
        )
        wait = min(first_wait * (1 << min(len(self.pauses) - 1, 60)), longest)
        if fill is None or fill.requests < LEAST_BURST:
            return wait
        lag = fill.lag(self.last.size)
        waits = (
            fill.began + due - now
            for window in PROBED_WINDOWS
            if now - min(self.began, fill.nearly_done) > LEAST_SPELL * window
            for due in ((NEARLY + 0.02) * window, 1.005 * window, 1.005 * window + lag)
        )
        return next((left for left in waits if 0 < left < 1.3 * wait), wait)

    def window(self, fill: Fill, recovered: float) -> float | None:
        """The round window that the server waited out, from the beginning of the fill."""
        held, free, lag = self.until - fill.began, recovered - fill.began, fill.lag(self.last.size)
        noticed = fill.lag(4 * self.last.size)  # new room is told from refunds after a few calls
        rested = recovered - min(self.began, fill.nearly_done)
        for window in ROUND_WINDOWS if self.last.asked else PROBED_WINDOWS:
            if fill.requests < LEAST_BURST or rested < LEAST_SPELL * window:
                return None
            probed_closely = NEARLY * window <= held and free <= 1.1 * window + noticed
            if (
                held < window + lag
                and free >= 0.98 * window
                and (probed_closely or self.last.asked)
            ):
                return window
        return None
