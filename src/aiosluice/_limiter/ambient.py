"""Options that hold for every call inside a `with` block."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar, Token
from typing import Any

from .._core.limits import check_number, check_tenant

_options: ContextVar[Mapping[str, Any] | None] = ContextVar("aiosluice_options", default=None)

ambient_options = _options.get  # those of the blocks around the caller, by name, or None


def call_options(
    *,
    tenant: str | None = None,
    background: bool | None = None,
    max_wait: float | None = None,
    account: str | None = None,
    tokens: float | None = None,
    cost: Mapping[str, float] | None = None,
) -> AbstractContextManager[None]:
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
    for unit, amount in (cost or {}).items():
        check_number(unit, amount)
    given = {"tenant": tenant, "background": background, "max_wait": max_wait, "account": account}
    options = {**given, "tokens": tokens, "cost": cost and dict(cost)}
    return CallOptionsBlock({name: value for name, value in options.items() if value is not None})


class CallOptionsBlock(AbstractContextManager[None]):
    """Not made by `contextmanager`, as that is also a decorator, with no effect on a coroutine."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self._token: Token[Mapping[str, Any] | None] | None = None

    def __enter__(self) -> None:
        if self._token:
            raise RuntimeError("these call_options are in use: call it again for each block")
        self._token = _options.set({**(_options.get() or {}), **self._options})

    def __exit__(self, *error: object) -> None:
        token, self._token = self._token, None
        assert token
        with suppress(ValueError):  # an abandoned generator is closed in another context
            _options.reset(token)
