"""What a failed embeddings request says about whose fault it was."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Literal

from .._core.errors import NeverFits, QuotaExhausted, RequestFailed
from .._http.failure import json_object
from ..providers import Reply

SAMPLES = 6
ABOUT_CONTENT = (400, 413, 422, 451)  # statuses that a part of a request, or its size, may draw
_GOLDEN = 0.618034  # its multiples fall evenly, and in step with no pattern
_ID = re.compile(r"(?<![\w-])(?=[\w-]*\d)[\w-]{12,}")  # some proxies put one in each message

Fault = Literal[
    "texts",  # maybe of one of them, or of their number: a smaller request may succeed
    "caller",  # of the key, the model or the options: any other request would fail too
    "request",  # of this one only, as far as is known
]


def fault_of(error: Exception) -> Fault:
    if isinstance(error, NeverFits):
        return "texts"
    if isinstance(error, QuotaExhausted):
        return "caller"
    if not isinstance(error, RequestFailed):
        return "request"
    if error.status in (401, 402, 403, 404, 405):
        return "caller"
    if error.status not in ABOUT_CONTENT:
        return "request"
    said = _reply(error).error
    field = said.get("param")
    names_other = isinstance(field, str) and field and "input" not in field
    return "caller" if names_other or said.get("code") == "model_not_found" else "texts"


def same_refusal(one: Exception, other: Exception) -> bool:
    if not (isinstance(one, RequestFailed) and isinstance(other, RequestFailed)):
        return False
    said = [_ID.sub("", _reply(error).message or error.body) for error in (one, other)]
    return one.status == other.status and said[0] == said[1]


def samples(texts: Sequence[str]) -> list[str]:
    """Texts that are unlikely all to be bad: the shortest that is not blank, and scattered ones."""
    filled = [text for text in texts if text.strip()] or texts
    scattered = [filled[int(step * _GOLDEN % 1 * len(filled))] for step in range(1, 4 * SAMPLES)]
    return list(dict.fromkeys([min(filled, key=len), *scattered]))[:SAMPLES]


def _reply(error: RequestFailed) -> Reply:
    return Reply(error.status or 0, {}, json_object(error.body.encode()))
