"""The limits that users declare, and the check that every number given to us passes."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from math import inf
from numbers import Real
from typing import ClassVar, NamedTuple

from .text import describe, figure


class Scope(NamedTuple):
    """Whose call it is. A limit names the fields that it counts apart."""

    key: str | None = None
    model: str | None = None
    account: str | None = None
    bucket: str | None = None  # the server's name for the limit of the call's route, if it has one
    tenant: str | None = None  # whom the caller is serving; the server never learns it


APART = "apart-"  # begins the `bucket` of a route that was found to have a limit of its own
# The tenant of calls that no cap may hold up, because all tenants wait for them.
UNCAPPED = "\0uncapped"

_COUNTED_APART = "key", "model", "account", "tenant"


def check_number(name: str, value: object, *, zero: bool = True, endless: bool = False) -> None:
    """Raise, naming the argument, unless it is a number that can be counted with."""
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    number = float(value)
    if not number >= 0 or (number == 0 and not zero) or (number == inf and not endless):
        kind = "a number" if endless else "a finite number"
        raise ValueError(f"{name} must be {kind} {'of 0 or more' if zero else 'above 0'}: {value}")


def check_tenant(tenant: object) -> None:
    if tenant is not None and not isinstance(tenant, str):
        raise TypeError(f"tenant must be text, not {type(tenant).__name__}")


def check_scope(scope: str | tuple[str, ...]) -> tuple[str, ...]:
    """The names in `scope`, always in the same order."""
    given = (scope,) if isinstance(scope, str) else tuple(scope)
    if any(name not in _COUNTED_APART for name in given):
        raise ValueError(f"scope may hold only 'key', 'model', 'account' and 'tenant': {scope!r}")
    return tuple(name for name in _COUNTED_APART if name in given)


def _check_limit(limit: Rate | Slots) -> None:
    check_number("limit", limit.limit, zero=False, endless=limit.assumed)
    if not isinstance(limit.unit, str) or not limit.unit:
        raise ValueError(f"unit must be a name such as 'tokens': {limit.unit!r}")
    object.__setattr__(limit, "scope", check_scope(limit.scope))


@dataclass(frozen=True)
class Rate:
    """At most `limit` units in any `per` seconds, counted apart for each value of `scope`.

    `scope` holds any of "key", "model", "account" and "tenant". `default` is the cost of a call
    that does not give one. An `assumed` limit is a guess that the server's own figure replaces; any
    other is only ever lowered by it.

    With `burst`, there is no window: the limit refills evenly, and at most `burst` units go at
    once. `burst=1` spaces calls out.
    """

    limit: float
    per: float = 60
    unit: str = "requests"
    scope: tuple[str, ...] = ("key", "model")
    default: float | None = None
    _: KW_ONLY
    burst: float | None = None
    assumed: bool = False

    def __post_init__(self) -> None:
        _check_limit(self)
        check_number("per", self.per, zero=False)
        if isinstance(self.burst, bool):
            raise TypeError("burst must be the number of units that may go at once, not a bool")
        if self.burst is not None:
            check_number("burst", self.burst, zero=False)
            check_number("limit", self.limit, zero=False)  # an unknown limit cannot refill
        if self.default is not None:
            check_number("default", self.default)

    def __str__(self) -> str:
        at_once = f", {figure(self.burst)} at once" if self.burst else ""
        return describe(self.limit, self.unit, self.per) + at_once


@dataclass(frozen=True)
class Slots:
    """At most `limit` units held at once, each for as long as its permit is open.

    `scope` and `assumed` are as for `Rate`.
    """

    limit: float
    unit: str = "requests"
    scope: tuple[str, ...] = ("account",)
    _: KW_ONLY
    assumed: bool = False
    per: ClassVar[None] = None  # slots have no window
    burst: ClassVar[None] = None

    def __post_init__(self) -> None:
        _check_limit(self)

    def __str__(self) -> str:
        return describe(self.limit, self.unit, self.per)


Limit = Rate | Slots


def largest_call(limit: Limit) -> float:
    """The most that one call may take of it."""
    return limit.burst or limit.limit
