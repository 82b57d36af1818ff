"""From a limiter's limits and a call's scope to the quotas that the call needs."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from math import inf

from .._core.limits import Limit, Scope
from .._core.quota import MeterId, Quota, Quotas
from .._core.runtime import clock, fork_aware, running_loop
from ..stores import Store
from ..stores._layout import key_digest

LEAST_SERVER_MARGIN = 0.05  # a request's way to the server does not shorten with the window


class QuotaCache:
    """Keeps the quotas of the scopes in use. One that is idle for two periods is dropped.

    With a `server_scope`, calls are HTTP requests. They also need the server meter of that scope,
    and their windows begin when they are sent, not when they are admitted.
    """

    def __init__(
        self,
        store: Store,
        budget: str,
        limits: Sequence[Limit],
        units: Mapping[str, int],
        headroom: float,
        margin: float | None,
        server_scope: tuple[str, ...] | None,
    ) -> None:
        self._store, self._budget, self._limits, self._units = store, budget, limits, units
        self._headroom, self._margin, self._server_scope = headroom, margin, server_scope
        self._period = max(1, min([60, *(limit.per for limit in limits if limit.per)]))
        self.after_fork()
        fork_aware.add(self)

    def after_fork(self) -> None:
        self.recent: dict[tuple[str | None, ...], Quotas] = {}  # the fast path looks here first
        self._older: dict[tuple[str | None, ...], Quotas] = {}
        self._timer_until = -inf  # a timer that has not rung by then was on a loop that has ended

    def get(self, scope: Scope) -> Quotas:
        quotas = self.recent.get(scope)
        if quotas is None:
            older = self._older.pop(scope, None)
            quotas = self.recent[scope] = older or self._make(scope)
            if clock() > self._timer_until:
                self._set_timer()
        return quotas

    def _set_timer(self) -> None:
        if loop := running_loop():
            self._timer_until = loop.time() + self._period + 1
            loop.call_later(self._period, _age, weakref.ref(self), self._timer_until)

    def age(self, timer: float) -> None:
        if timer == self._timer_until:
            self._older, self.recent, self._timer_until = self.recent, {}, -inf
            if self._older:
                self._set_timer()

    def _make(self, scope: Scope) -> Quotas:
        values = {name: None if v is None else str(v) for name, v in scope._asdict().items()}
        values["key"] = values["key"] and key_digest(values["key"])

        def meter_id(unit: str | None, per: float | None, names: tuple[str, ...]) -> MeterId:
            return MeterId(self._budget, unit, per, tuple((name, values[name]) for name in names))

        declared = [
            self._declared(meter_id(limit.unit, limit.per, limit.scope), limit, position)
            for position, limit in enumerate(self._limits)
        ]
        if self._server_scope is None:
            return Quotas(scope, declared, None)
        id = meter_id(None, None, self._server_scope)
        unknown = all(limit.limit == inf for limit in self._limits if limit.per)
        server = Quota(id, self._store.meter(id), inf, None, position=len(declared), assumed=True)
        server.probe, server.ordinary = unknown, 0 if unknown else inf
        return Quotas(scope, declared, server)

    def _declared(self, id: MeterId, limit: Limit, position: int) -> Quota:
        per, size, headroom = limit.per and float(limit.per), float(limit.limit), self._headroom
        quota = Quota(id, self._store.meter(id), size, per, self._units[limit.unit], position)
        quota.assumed, quota.headroom, quota.ordinary = limit.assumed, headroom, inf
        if per is not None:
            http = self._server_scope is not None
            usual_margin = min(1, max(per / 100, LEAST_SERVER_MARGIN if http else 0))
            quota.margin = usual_margin if self._margin is None else self._margin
            quota.lifetime = None if http else per + quota.margin
            quota.grain = min(quota.margin / 10, 0.001)
            quota.refundable = limit.unit != "requests"
            if headroom:  # a larger call widens the headroom
                quota.ordinary = max(1.0, headroom * size)
        return quota


def _age(reference: weakref.ref[QuotaCache], timer: float) -> None:
    if cache := reference():
        cache.age(timer)
