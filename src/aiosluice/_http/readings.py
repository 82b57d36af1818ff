"""Completing what a reply's headers say, from the provider and from earlier replies."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from .._core.feedback import Reading
from .._core.limits import Scope
from .._core.quota import Quota
from .._core.recent import Recent
from .._core.runtime import clock
from .._limiter import Grant, ServerLimiter
from ..providers import Provider, Request
from ..providers._headers import PERIODS
from .blame import Blame
from .resets import ResetClock, Trip
from .routes import Routes


class Readings:
    """For one origin. Every client of its budget in this process shares the last three."""

    def __init__(
        self,
        provider: Provider,
        limiter: ServerLimiter,
        routes: Routes,
        blame: Blame,
        resets: Recent[Hashable, ResetClock],
    ) -> None:
        self._limiter, self._routes, self._blame, self._resets = limiter, routes, blame, resets
        self._usual = provider.window
        known = [provider.window, *(limit.per for limit in provider.limits), *PERIODS.values()]
        self._periods = [period for period in known if period]

    def complete(
        self, readings: Sequence[Reading], request: Request, grant: Grant, status: int
    ) -> list[Reading]:
        """The readings with their periods and exact resets. Any bucket that they name is noted."""
        if named := readings[0].bucket:
            self._routes.note(request, named)
        bucket = named and self._routes.bucket_of(request)
        trip = Trip(grant.sent_at, clock(), alone=not grant.seen.in_flight)
        completed = []
        for reading in readings:
            if not reading.window:
                reading = reading._replace(window=self._period(reading))
            if reading.unit == "requests" and not reading.refills:
                name = grant.server_id, bucket, reading.limit
                resets = self._resets.get(name) or self._resets.add(name, ResetClock())
                reading = resets.refine(reading, trip, refused=status in (403, 429))
            completed.append(reading)
        return completed

    def scope_of(self, request: Request, scope: Scope) -> Scope:
        """A call's scope, with the bucket that its route is now thought to be in."""
        bucket = self._routes.bucket_of(request) or self._blame.bucket_of(request, scope.model)
        return scope._replace(bucket=bucket) if bucket else scope

    def route(self, readings: Sequence[Reading], request: Request, scope: Scope) -> Quota | None:
        """The quota of the bucket that a reply names."""
        if not (readings and readings[0].bucket):
            return None
        return self._limiter.quotas(self.scope_of(request, scope)).route

    def _period(self, reading: Reading) -> float | None:
        reset, limit = reading.reset, reading.limit
        if reading.refills and reset and limit and reading.remaining < limit:
            return self._refill_period(reset, limit / (limit - reading.remaining))
        # A reset may be rounded up, and a window may end a little late.
        return self._usual if self._usual and (reset or 0) <= 1.1 * self._usual + 2 else None

    def _refill_period(self, reset: float, parts: float) -> float | None:
        """The period of a limit that refills one of so many parts in `reset` seconds.

        Both figures are rounded, so the periods that the user gave are tried first, then the usual
        ones.
        """
        error = 2 if reset.is_integer() else 0.001 if reset < 1 else 0.01
        low, high = (reset - error) * parts / 2, (reset + error) * parts * 2
        return next((period for period in self._periods if low <= period <= high), reset * parts)
