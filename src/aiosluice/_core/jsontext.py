"""JSON with the meaning that the standard library gives it, several times faster."""

from __future__ import annotations

import json
from typing import Any

import msgspec

_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder().decode


def dump(value: Any) -> bytes:
    """msgspec writes a NaN as null, and takes sets and dates, so what it writes is read back."""
    try:
        text = _encode(value)
        if _decode(text) == value:
            return text
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
        pass
    return json.dumps(value).encode()


def compact(value: Any) -> str:
    """For measuring, so any value is written somehow."""
    try:
        return _encode(value).decode()
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def load(text: bytes | str) -> Any:
    """msgspec refuses a NaN, a lone surrogate and any encoding but UTF-8."""
    try:
        return _decode(text)
    except (ValueError, msgspec.DecodeError):
        return json.loads(text)
