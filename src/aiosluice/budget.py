"""A set of limits bound to a store under a name: what a call costs, and which meters it needs."""

from __future__ import annotations

import asyncio
import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from .courier import Courier
from .errors import NeverFits, WaitTooLong
from .events import Event, Hook, Kind
from .limits import SCOPES, Limit, Rate, Slots, check_number, describe, figure
from .line import Line
from .pacing import Pace, Pacer
from .shedding import LONGEST_PAUSE
from .stores import MemoryStore, SharedStore, Store
from .stores.protocol import Need, Refusal, Route, Scope

log = logging.getLogger("aiosluice")

ONE = 1.0  # `requests` when the caller gave none, told from an explicit 1 by identity
UNSET = -1.0  # the default of a unit that must be given
ALLOWANCE = "allowance"  # names the meter that holds a server's word on a session's requests


class Budget:
    """What limiters and sessions have in common.

    A session gives its `allowance`: slots without a limit of their own, held until a reply's
    headers come, through which the server's pauses and `remaining` act. Its entries in windows
    stay pinned until it stamps them.
    """

    def __init__(
        self,
        limits: Sequence[Limit],
        store: Store,
        name: str,
        *,
        headroom: float,
        margin: float | None,
        pace: Pace | None,
        max_queue: int | None,
        on_event: Hook | None,
        allowance: Slots | None = None,
        probe: bool = False,
    ) -> None:
        for limit in limits:
            if not isinstance(limit, Rate | Slots):
                raise TypeError(f"limits must be Rate or Slots, not {type(limit).__name__}")
        check_number("headroom", headroom)
        if headroom >= 1:
            raise ValueError(f"headroom is a share of each limit, so below 1: {headroom}")
        for option, value in (("margin", margin), ("max_queue", max_queue)):
            if value is not None:
                check_number(option, value)
        if on_event is not None and not callable(on_event):
            raise TypeError("on_event must be a function that takes an Event")
        self.store, self.name, self.headroom, self.max_queue = store, name, headroom, max_queue
        self.hook, self.pacer = on_event, None if pace is None else Pacer(pace)
        self.allowance, self._margin, self._probe = allowance, margin, probe

        # Limits that differ only in size share a meter, so only the lowest matters.
        lowest: dict[object, Limit] = {}
        for limit in limits:
            kind = limit.unit, limit.per, limit.scope
            lowest[kind] = min(lowest.get(kind, limit), limit, key=lambda limit: limit.limit)
        self.limits = [*lowest.values(), *([allowance] if allowance else [])]
        self.counted = {limit.unit for limit in self.limits}
        self.units = {
            unit: i
            for i, unit in enumerate(dict.fromkeys(["requests", *(limit.unit for limit in limits)]))
        }
        self.defaults = [self._default(unit, limits) for unit in self.units]
        self._tokens = self.units.get("tokens")

        self.waiting = 0  # of its calls, in line
        self.routes: dict[Scope, Route] = {}
        self.line: Line | None = None  # a shared store has one for each event loop instead
        if isinstance(store, MemoryStore):
            self.line = store.local.get(Line) or store.local.setdefault(
                Line, Line(store, store.take)
            )

    @staticmethod
    def _default(unit: str, limits: Sequence[Limit]) -> float:
        rates = [limit for limit in limits if isinstance(limit, Rate) and limit.unit == unit]
        unset = ONE if unit == "requests" else UNSET if rates else 0.0
        return max((float(r.default) for r in rates if r.default is not None), default=unset)

    def line_for(self, loop: asyncio.AbstractEventLoop) -> Line:
        store = self.store
        if not isinstance(store, SharedStore):
            assert self.line
            return self.line
        return Courier.of(store, loop)

    def amounts(
        self,
        base: Sequence[float],
        requests: float | None,
        tokens: float | None,
        cost: Mapping[str, float] | None,
    ) -> list[float]:
        """`base`, with the amounts given in place of its own."""
        amounts = [*base]
        if tokens is not None:
            if type(tokens) is int and tokens >= 0 and self._tokens:
                amounts[self._tokens] = tokens + 0.0  # sums of one type are faster
            else:
                self._set(amounts, "tokens", tokens)
        if (
            requests is not ONE
            and requests is not None
            and (requests != 1 or "requests" in self.counted)
        ):
            self._set(amounts, "requests", requests)
        if cost:
            if not isinstance(cost, Mapping):
                raise TypeError(f"cost must map units to amounts, as in {{'points': 3}}: {cost!r}")
            for unit, amount in cost.items():
                self._set(amounts, unit, amount)
        return amounts

    def overlay(self, base: Sequence[float], amounts: Mapping[str, float]) -> list[float]:
        """As `amounts`, for our own figures: unchecked, and left out if nothing counts them."""
        result, units = [*base], self.units
        for unit in amounts:
            if unit in units:
                result[units[unit]] = amounts[unit] + 0.0
        return result

    def _set(self, amounts: list[float], unit: str, amount: float) -> None:
        if unit not in self.counted:
            counted = ", ".join(sorted(self.counted)) or "nothing"
            raise ValueError(f"no limit counts {unit!r}; {self.name} counts {counted}")
        check_number(unit, amount)
        amounts[self.units[unit]] = float(amount)

    def unpriced(self, amounts: Sequence[float]) -> ValueError:
        unit = list(self.units)[amounts.index(UNSET)]
        how = "tokens=" if unit == "tokens" else f"cost={{{unit!r}: ...}}"
        return ValueError(f"{self.name} counts {unit!r}: give {how}, or a default to its Rate")

    def route(self, scope: Scope, now: float) -> Route:
        """Callers hold the line's lock."""
        if route := self.routes.get(scope):
            return route
        key, model, account = (None if value is None else str(value) for value in scope)
        digest = key and hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:16]
        values = dict(zip(SCOPES, (digest, model, account), strict=True))
        self.store.tend(self, now)
        needs = [self._need(index, limit, values) for index, limit in enumerate(self.limits)]
        route = self.routes[scope] = Route(needs, now)
        return route

    def _need(self, index: int, limit: Limit, values: dict[str, str | None]) -> Need:
        per, scope = float(limit.per), {name: values[name] for name in limit.scope}
        name = json.dumps(
            [self.name, ALLOWANCE if limit is self.allowance else limit.unit, per, scope]
        )
        margin = self._margin
        if margin is None:  # a request's way to the server does not shorten with the window
            margin = min(1, max(per / 100, 0.05 if self.allowance else 0))
        probe = self._probe and limit is self.allowance
        small = max(1.0, self.headroom * limit.limit) if per and self.headroom else inf
        return Need(
            meter=self.store.meter(name, per),
            name=name,
            index=index,
            unit=self.units[limit.unit],
            limit=float(limit.limit),
            assumed=limit.assumed,
            per=per,
            span=per + margin if per and not self.allowance else 0.0,
            margin=margin if per else 0,
            grain=min(margin / 10, 0.001),
            headroom=self.headroom,
            small=0.0 if probe else small,
            probe=probe,
            refundable=bool(per) and limit.unit != "requests",
        )

    def emit(
        self, kind: Kind, model: str | None, amounts: Sequence[float] = (), **facts: Any
    ) -> None:
        if self.hook:
            try:
                by_unit = dict(zip(self.units, amounts, strict=False))
                self.hook(Event(kind, self.name, model, by_unit, **facts))
            except Exception:
                log.exception("The on_event hook failed; the call goes on")

    def explain(self, need: Need, refusal: Refusal) -> str:
        if refusal.cause == "server":
            return f"{self.name} is held back: the server refused, failed or said to wait"
        return f"{self.name} is at its limit of {self._describe(need, refusal.limit)}"

    def _describe(self, need: Need, limit: float) -> str:
        return describe(limit, self.limits[need.index].unit, need.per)

    def never_fits(self, need: Need, amount: float, limit: float) -> NeverFits:
        unit = self.limits[need.index].unit
        return NeverFits(
            f"needs {figure(amount)} {unit} but {self.name} allows "
            f"{self._describe(need, limit)}. Make the call smaller.",
            unit=unit,
            needed=amount,
            limit=limit,
            per=need.per,
        )

    def too_long(
        self, why: str, wait: float, max_wait: float | None, *, full: bool = False
    ) -> WaitTooLong:
        if full:
            bound = f"max_queue={self.max_queue} calls wait already"
        elif max_wait is None:
            bound = f"a wait over {LONGEST_PAUSE:.0f} s needs a max_wait that allows it"
        else:
            bound = f"max_wait leaves {figure(max_wait)} s"
        retry_after = wait if 0 < wait < inf else 1.0  # nobody knows when a slot will be freed
        message = f"{why}, and {bound}. Try again in about {figure(round(retry_after, 1))} s."
        return WaitTooLong(message, retry_after=retry_after)
