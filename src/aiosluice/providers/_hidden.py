"""Finding a failure inside a 200, as its whole body or as its stream's first event."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ._replies import Reply, objects_in
from ._usage import parse_json

LONGEST = 65_536  # bytes; what begins with more than this is an answer

# The names that vendors give to errors in place of a status.
_STATUSES = {
    "billing_error": 402,
    "insufficient_quota": 429,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "slow_down": 429,
    "too_many_requests": 429,
    "api_error": 500,
    "server_error": 500,
    "server_is_overloaded": 503,
    "timeout_error": 504,
    "overloaded_error": 529,
}
_STATUS = re.compile("[45][0-9][0-9]")
_EVENT_END = re.compile(rb"\r\n\r\n|\n\r?\n|\r\r")
_decode = json.JSONDecoder().raw_decode


def status_of_error(document: Mapping[str, Any]) -> int | None:
    """The status that an error's `code` or `type` stands for, unless it comes with an answer."""
    if not (isinstance(document.get("error"), dict) or document.get("type") == "error"):
        return None
    if document.get("output") or any(map(_has_content, objects_in(document.get("choices")))):
        return None
    error = Reply(200, {}, document).error
    code, kind = str(error.get("code")), str(error.get("type"))
    return int(code) if _STATUS.fullmatch(code) else _STATUSES.get(code) or _STATUSES.get(kind)


def _has_content(choice: Mapping[str, Any]) -> bool:
    part = choice.get("message") or choice.get("delta") or choice
    return isinstance(part, dict) and any(map(part.get, ("content", "text", "tool_calls")))


@dataclass(frozen=True)
class ErrorsIn200:
    """Where a service reports failures inside a 200. A model call's stream is always examined.

    Args:
        paths: The replies to POSTs whose path ends in one of these are examined too.
        status: From the body, or the first event's data, to the status that it stands for or None.
        marker: Only a document that holds these bytes is parsed and shown to `status`.
    """

    paths: tuple[str, ...] = ()
    status: Callable[[Mapping[str, Any]], int | None] = status_of_error
    marker: bytes = b'"error'

    def __post_init__(self) -> None:
        paths = (self.paths,) if isinstance(self.paths, str) else tuple(self.paths)
        object.__setattr__(self, "paths", paths)


class Hidden(NamedTuple):
    """A failure, as the reply that it stands for."""

    status: int
    body: bytes


class Opening:
    """Is shown the beginning of a body until it can tell whether that is a failure."""

    __slots__ = ("_rules", "_streams", "failure")

    def __init__(self, rules: ErrorsIn200, streams: bool) -> None:
        self._rules, self._streams = rules, streams
        self.failure: Hidden | None = None

    def examine(self, data: bytes, ended: bool) -> bool:
        """`data` is all of the body so far. True once no more of it is needed."""
        end = data.find(b"\n\n") if data[:5] == b"data:" else -1
        if end > 0 and data.find(self._rules.marker, 0, end) < 0:  # the usual stream
            return True
        start = data[:LONGEST].lstrip()
        if not start:  # A server may keep the connection alive with white space.
            document = None
        elif start[0] in b":deir":  # a comment, or one of the four fields of an event
            document = _first_event(start + b"\n\n" if ended else start)
        elif start[0] not in b"{[":
            return True
        elif self._streams:
            document = _first_object(start)
        else:
            document = start if ended else None
        if document is None:
            return ended or len(data) >= LONGEST
        if self._rules.marker in document and isinstance(parsed := parse_json(document), dict):
            status = self._rules.status(parsed)
            self.failure = Hidden(status, document) if status else None
        return True


def _first_event(data: bytes) -> bytes | None:
    """The data of the first server-sent event that is whole, and more than a keep-alive."""
    at = 0
    while end := _EVENT_END.search(data, at):
        lines, at = data[at : end.start()].splitlines(), end.end()
        parts = [line[5:] for line in lines if line[:5] == b"data:"]
        if parts and b"event: ping" not in lines:
            return b"\n".join(parts).strip()
    return None


def _first_object(data: bytes) -> bytes | None:
    """The first object of a stream that is JSON, such as one long array, if it is whole."""
    data = data.removeprefix(b"[").lstrip()
    try:
        return data[: _decode(data.decode("latin-1"))[1]]
    except (ValueError, RecursionError):
        return None
