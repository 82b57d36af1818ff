"""What the OpenAI and Anthropic SDKs, and others built like them, need of a transport."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from functools import cache
from typing import Any

from .._core.errors import RetriesExhausted, SluiceError
from ..providers._headers import Headers

ATTEMPT_HEADER = "x-stainless-retry-count"  # in which they number their own attempts

# What ended the caller's last request. The SDK's own retry gets it again, and is not sent.
last_error: ContextVar[Exception | None] = ContextVar("aiosluice_last_error", default=None)


def error_for_sdk(error: Exception, headers: Headers, broken: type[Exception]) -> Exception:
    """`broken` is the library's `RequestError`."""
    cause = error.__cause__
    if isinstance(error, RetriesExhausted) and isinstance(cause, broken):
        return cause  # of which the SDK makes its APIConnectionError
    # Anthropic's SDK reports any error but its own as a failed connection: be one of its own.
    sdk, ours = sys.modules.get("anthropic"), isinstance(error, SluiceError)
    if not (sdk and (ours or type(error) is TypeError) and "anthropic-version" in headers):
        return error
    kind: Any = type(error)
    both = _mixed(kind, sdk.AnthropicError)(*error.args, **vars(error))
    both.__cause__ = cause
    return both


@cache
def _mixed(ours: type[Exception], theirs: type) -> type[Exception]:
    return type(ours.__name__, (ours, theirs), {"__reduce__": lambda e: (ours, e.args, vars(e))})
