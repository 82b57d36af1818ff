"""Options that hold for every call inside a `with` block."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from .._core.limits import check_number, check_tenant

_options: ContextVar[Mapping[str, Any] | None] = ContextVar("aiosluice_options", default=None)

ambient_options = _options.get  # those of the blocks around the caller, by name, or None


@contextmanager
def call_options(
    *,
    tenant: str | None = None,
    background: bool | None = None,
    max_wait: float | None = None,
    account: str | None = None,
    tokens: float | None = None,
    cost: Mapping[str, float] | None = None,
) -> Iterator[None]:
    """Set these keywords for every call inside the block, and in the tasks that it starts.

    This is how they reach a transport through an SDK or a framework. A call's own keywords come
    first, then the innermost block's, then those of its session or transport. A `Limiter` does not
    take `tokens` and `cost` from here, as its units are its own.
    """
    check_tenant(tenant)
    if max_wait is not None:
        check_number("max_wait", max_wait, endless=True)
    if tokens is not None:
        check_number("tokens", tokens)
    if not isinstance(cost, Mapping | None):
        raise TypeError(f"cost must map units to amounts, as in {{'points': 3}}: {cost!r}")
    given = {"tenant": tenant, "background": background, "max_wait": max_wait, "account": account}
    inner = {**given, "tokens": tokens, "cost": cost and dict(cost)}
    outer = _options.get()
    token = _options.set(
        {**(outer or {}), **{name: v for name, v in inner.items() if v is not None}}
    )
    try:
        yield
    finally:
        with suppress(ValueError):  # an abandoned generator is closed in another context
            _options.reset(token)
