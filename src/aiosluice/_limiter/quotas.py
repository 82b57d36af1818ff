"""From a limiter's limits and a call's scope to the quotas that the call needs."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf

from .._core.limits import APART, UNCAPPED, Limit, Scope, check_tenant
from .._core.quota import MeterId, Quota, Quotas
from .._core.runtime import clock, fork_aware, running_loop
from ..stores import Store
from ..stores._layout import key_digest
from .waiter import Terms

Fields = tuple[tuple[str, str | None], ...]  # a scope, as a `MeterId` has it

NO_SCOPE = Scope()
BUCKET_MARGIN = 0.03  # of the time that a whole burst takes to refill
LEAST_SERVER_MARGIN = 0.05  # a request's way to the server does not shorten with the window


@dataclass(frozen=True)
class Server:
    """What a limiter must know of a server, beside its limits."""

    scope: tuple[str, ...] = ()  # whom its headers and refusals apply to
    counts_tokens: bool = False
    late_windows: bool = False  # it counts a call from its end
    trust_windows: bool = False  # a refusal means that someone else spends a declared window


class QuotaCache:
    """Keeps the quotas of the scopes in use. One that is idle for two periods is dropped.

    With a `server`, calls are HTTP requests. They also need the server meters of its scope,
    and their windows begin when they are sent, not when they are admitted. It knows nothing of
    the limits in `own`.
    """

    def __init__(
        self,
        store: Store,
        budget: str,
        limits: Sequence[Limit],
        own: Collection[Limit],
        units: Mapping[str, int],
        terms: Terms,
        margin: float | None,
        server: Server | None,
    ) -> None:
        self._store, self._budget, self._units = store, budget, units
        self.terms, self._own, self._margin, self._http = terms, own, margin, server
        self._unknown = all(lim.limit == inf for lim in limits if lim.per and lim not in own)
        self._caps_tenants = any("tenant" in limit.scope for limit in limits)
        self._patterns = [(lim.scope, self._pattern(lim), self._is_first(lim)) for lim in limits]
        self._period = max(1, min([60, *(limit.per for limit in limits if limit.per)]))
        self.after_fork()
        fork_aware.add(self)

    def after_fork(self) -> None:
        self.recent: dict[tuple[str | None, ...], Quotas] = {}  # the fast path looks here first
        self.unscoped: Quotas | None = None  # those of `recent` for a call with no scope
        self._older: dict[tuple[str | None, ...], Quotas] = {}
        self._timer_until = -inf  # a timer that has not rung by then was on a loop that has ended

    def get(self, scope: Scope) -> Quotas:
        quotas = self.recent.get(scope)
        if quotas is None:
            older = self._older.pop(scope, None)
            quotas = self.recent[scope] = older or self._make(scope)
            quotas.terms = self.terms
            if scope == NO_SCOPE:
                self.unscoped = quotas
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
            self.unscoped = None
            if self._older:
                self._set_timer()

    def _make(self, scope: Scope) -> Quotas:
        check_tenant(scope.tenant)
        if scope.tenant is not None and not self._caps_tenants:  # so all have the same quotas
            return self.get(scope._replace(tenant=None)).for_scope(scope)
        values = {name: None if v is None else str(v) for name, v in scope._asdict().items()}
        key = values.pop("key")
        fields = {name: _field(name, value) for name, value in values.items()}
        fields["key"] = "key", key and key_digest(key)

        def scope_of(names: tuple[str, ...]) -> Fields:
            return tuple(fields[name] for name in names)

        scopes = {names: scope_of(names) for names, _, _ in self._patterns}
        declared = [
            self._declared(pattern, scopes[names], first)
            for names, pattern, first in self._patterns
        ]
        if self._http is None:
            return Quotas(scope, declared)
        if scope.tenant == UNCAPPED:
            declared = [quota for quota in declared if not quota.id.is_cap]
        names, named = self._http.scope, scope.bucket
        if named and named.startswith(APART):
            names, named = (*names, "bucket"), None
        server = self._server("requests", scope_of(names))
        if self._unknown:  # so it is approached by doubling
            server.probe, server.quick_up_to = True, 0
        theirs = [quota for quota in declared if not quota.own]
        windowless = not any(q.id.unit == "tokens" and q.per and not q.burst for q in theirs)
        has_tokens = "tokens" in self._units and (windowless or not self._http.trust_windows)
        tokens = self._server("tokens", scope_of(names)) if has_tokens else None
        route = self._server("requests", scope_of((*names, "bucket"))) if named else None
        if route:
            route.probe, route.quick_up_to = True, 0
        return Quotas(scope, declared, server, tokens, route)

    def _server(self, unit: str, scope: Fields) -> Quota:
        id = MeterId(self._budget, unit, None, scope, "server")
        meter = self._store.meter(id)
        return Quota(id, meter, inf, None, self._units[unit], assumed=True, quick_up_to=inf)

    def _declared(self, pattern: Quota, scope: Fields, is_first: bool) -> Quota:
        meter = self._store.meter(id := pattern.id._replace(scope=scope))
        return replace(
            pattern, id=id, meter=meter, key=None if is_first else (meter, pattern.limit)
        )

    def _is_first(self, limit: Limit) -> bool:
        """Whether it has the size of the store's first limit of its kind: see `Quota.key`."""
        kind = limit.unit, limit.per, limit.scope
        return self._store.in_process((Quota, kind), lambda: limit.limit) == limit.limit

    def _pattern(self, limit: Limit) -> Quota:
        """A limit's quota with no scope and no meter. Those of all scopes share its figures."""
        per, size, http = limit.per and float(limit.per), float(limit.limit), self._http
        id = MeterId(self._budget, limit.unit, per, (), "bucket" if limit.burst else "count")
        quota = Quota(id, None, size, per, self._units[limit.unit])
        quota.assumed, quota.quick_up_to, quota.own = limit.assumed, inf, limit in self._own
        if per is None:
            return quota
        if limit.burst:
            quota.burst, quota.quick_up_to = float(limit.burst), 0
            usual_margin = min(1, BUCKET_MARGIN * quota.burst * per / size)
        else:
            usual_margin = min(1, max(per / 100, 0 if http is None else LEAST_SERVER_MARGIN))
            quota.refundable, quota.headroom = limit.unit != "requests", self.terms.headroom
        quota.margin = usual_margin if self._margin is None else self._margin
        quota.grain = min(quota.margin / 10, 0.001)
        quota.lifetime = per + quota.margin if http is None else None
        if quota.headroom:  # a larger call widens the headroom
            quota.quick_up_to = max(1.0, quota.headroom * size)
        return quota


@lru_cache(64)
def _field(name: str, value: str | None) -> tuple[str, str | None]:
    """To save memory, the scopes of many keys share their other fields."""
    return name, value


def _age(reference: weakref.ref[QuotaCache], timer: float) -> None:
    if cache := reference():
        cache.age(timer)
