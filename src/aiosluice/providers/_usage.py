"""Finding the usage in a reply, plain or streamed, without holding the reply."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from .._core import jsontext
from ._endpoints import field_at

Translate = Callable[[Mapping[str, Any]], Mapping[str, Any]]

_LAST_EVENT = re.compile(
    rb'\[DONE\]|"choices":\s*\[\]|"message_delta"|"output_tokens_details"|"finishReason"'
)
_ERROR = re.compile(rb'"error"\s*:\s*[{"]|"(?:type|finish_reason)"\s*:\s*"error"')
_SPAN = 8192  # a usage object is shorter than this
_BATCH = 65_536
_decode = json.JSONDecoder().raw_decode


@dataclass(slots=True)
class Usage:
    """The tokens that a reply reports."""

    prompt: int  # cached tokens included
    completion: int
    total: int
    cached: int = 0  # read from a cache, where the vendor reports them apart
    cache_written: int = 0  # written to that cache


def parse_json(body: bytes) -> Any:
    """None if it is not JSON."""
    try:
        return jsontext.load(body)
    except (ValueError, RecursionError):
        return None


@lru_cache(64)
def _opening(fields: tuple[str, ...]) -> re.Pattern[bytes]:
    """Inside a JSON string the quotes would be escaped, so an answer's text cannot match."""
    names = "|".join({re.escape(field.rpartition(".")[2]) for field in fields})
    return re.compile(rf'"(?:{names})"\s{{0,64}}:\s{{0,64}}\{{'.encode())


class UsageReader:
    """Of a stream's reports it keeps each field's highest, as their counts are cumulative."""

    __slots__ = (
        "_chunks",
        "_fields",
        "_plain",
        "_report",
        "_search",
        "_size",
        "_translate",
        "failed",
    )

    def __init__(
        self, fields: tuple[str, ...] = ("usage",), translate: Translate | None = None
    ) -> None:
        self._fields, self._translate = fields, translate
        self._search = _opening(fields).search
        self._chunks: list[bytes] = []
        self._size = 0
        self._plain: bool | None = None  # one JSON object, and not a stream
        self._report: dict[str, Any] = {}
        self.failed = False  # set by `result` if a stream ended in an error event

    def feed(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._size += len(chunk)
        if self._size > _BATCH:
            # The tail is read twice, which does no harm, so that an object may straddle two scans.
            self._chunks, self._size = [self._scan()[-_SPAN:]], 0

    def _scan(self) -> bytes:
        data = b"".join(self._chunks)
        plain = self._plain
        if plain is None:
            plain = self._plain = data[:1] == b"{" or data[:16].lstrip()[:1] == b"{"
        if plain and len(data) < _SPAN and self._read_whole(data):  # quicker than a search
            return data
        at = found = 0
        while match := self._search(data, at):
            at, found = match.end(), found + 1
            text = data[at - 1 : at + _SPAN].decode("latin-1")
            try:
                report = _decode(text if plain else text.replace("\ndata:", ""))[0]
            except (ValueError, RecursionError):
                continue
            if not plain:
                self._merge(report)
            else:
                self._report = report
        # In one object, all reports but one are a part of the answer, such as a tool's arguments.
        if found > 1 and plain:
            self._read_whole(data)
        return data

    def _read_whole(self, data: bytes) -> bool:
        """True if the reply is one JSON object, with a report where one belongs."""
        if not isinstance(whole := parse_json(data), dict):
            return False
        self._report = {}
        for field in self._fields:
            if isinstance(report := field_at(whole, field), dict):
                self._report = report
                return True
        return False

    def _merge(self, report: dict[str, Any]) -> None:
        """Nested objects are kept too, for `translate`."""
        for name, value in report.items():
            if type(value) is int:
                before = self._report.get(name)
                self._report[name] = max(_count(value), before if type(before) is int else 0)
            elif type(value) is dict:
                self._report[name] = value

    def result(self, complete: bool) -> tuple[Usage | None, bool]:
        """The usage seen, and whether it is final.

        A cut stream's is final only after its last event, and a failed stream's never is.
        """
        data = self._scan()
        if not self._plain and data.find(b'error"', -_SPAN) >= 0:
            self.failed = bool(_ERROR.search(data[-_SPAN:]))
        report = self._translate(self._report) if self._translate else self._report
        get: Callable[[str], Any] = report.get
        prompt, completion, total = (
            get("prompt_tokens"),
            get("completion_tokens"),
            get("total_tokens"),
        )
        whole = complete and type(prompt) is type(completion) is type(total) is int
        if whole and 0 <= prompt <= total < 10**15 and 0 <= completion <= total and total:
            return Usage(prompt, completion, total), not self.failed  # the usual case
        total, cached, written = _count(total), 0, 0
        if prompt is None:
            prompt, completion = get("input_tokens"), get("output_tokens")
            if type(prompt) is not int and not total:
                return None, False
            cached = _count(get("cache_read_input_tokens"))
            written = _count(get("cache_creation_input_tokens"))
            prompt = _count(prompt) + cached + written
        final = (bool(total) or type(completion) is int) and not self.failed
        prompt, completion = _count(prompt), _count(completion)
        usage = Usage(prompt, completion, total or prompt + completion, cached, written)
        return usage, final and (complete or bool(_LAST_EVENT.search(data[-_SPAN:])))


class OuterUsageReader(UsageReader):
    """For a reply that is one long list, before or after which its usage must be."""

    __slots__ = ()

    def feed(self, chunk: bytes) -> None:
        if self._size < _SPAN:
            self._chunks.append(chunk)
            self._size += len(chunk)
            if self._size >= _SPAN:
                data = b"".join(self._chunks)
                self._chunks = [data[:_SPAN], data[_SPAN:][-_SPAN:]]
        else:
            self._chunks[1] = (self._chunks[1] + chunk[-_SPAN:])[-_SPAN:]


def _count(value: Any) -> int:
    return value if type(value) is int and 0 <= value < 10**15 else 0
