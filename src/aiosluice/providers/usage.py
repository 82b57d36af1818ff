"""Finding the usage in a reply, plain or streamed, without holding the reply."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

# Inside a JSON string the quotes would be escaped, so an answer's text cannot match.
_USAGE = re.compile(rb'"usage"\s{0,64}:\s{0,64}\{')
_LAST_EVENT = re.compile(rb'\[DONE\]|"choices":\s*\[\]|"message_delta"|"output_tokens_details"')
_SPAN = 8192  # a usage object is shorter than this
_BATCH = 65_536
_decode = json.JSONDecoder().raw_decode


@dataclass(slots=True)
class Usage:
    prompt: int  # cached tokens included
    completion: int
    total: int
    cached: int = 0  # read from a cache, where the vendor reports them apart


def parse_json(body: bytes) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return None


def _merge(fields: dict[str, int], report: dict[str, Any]) -> None:
    for name, count in report.items():
        if type(count) is int and fields.get(name, 0) <= count < 10**15:
            fields[name] = count


class UsageReader:
    """Of a stream's reports it keeps each field's highest, as their counts are cumulative."""

    __slots__ = ("_chunks", "_fields", "_plain", "_size", "_tail")

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._size = 0
        self._plain: bool | None = None  # one JSON object, and not a stream
        self._tail = b""
        self._fields: dict[str, int] = {}

    def feed(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._size += len(chunk)
        if self._size > _BATCH:
            self._scan()

    def _scan(self) -> None:
        # The tail is read twice, which does no harm, so that an object may straddle two scans.
        data = self._tail + b"".join(self._chunks)
        self._chunks, self._size, self._tail = [], 0, data[-_SPAN:]
        if self._plain is None and data:
            self._plain = data[:64].lstrip().startswith(b"{")
        fields, at, found = self._fields, 0, 0
        while match := _USAGE.search(data, at):
            at, found = match.end(), found + 1
            text = data[at - 1 : at + _SPAN].decode("latin-1").replace("\ndata:", "")
            try:
                report = _decode(text)[0]
            except (ValueError, RecursionError):
                continue
            if self._plain:  # any other is a part of the answer, such as a tool's arguments
                fields.clear()
            _merge(fields, report)
        if found > 1 and self._plain and isinstance(whole := parse_json(data), dict):
            fields.clear()
            _merge(fields, whole["usage"] if isinstance(whole.get("usage"), dict) else {})

    def result(self, complete: bool) -> tuple[Usage | None, bool]:
        """The usage seen, and whether it is final. A cut stream's is only after its last event."""
        self._scan()
        get = self._fields.get
        prompt = get("prompt_tokens") or get("input_tokens")
        completion = get("completion_tokens", get("output_tokens"))
        total = get("total_tokens")
        if total is None and prompt is None and "input_tokens" not in self._fields:
            return None, False
        cached = get("cache_read_input_tokens", 0)
        prompt = (prompt or 0) + cached + get("cache_creation_input_tokens", 0)
        whole = total is not None or completion is not None
        usage = Usage(prompt, completion or 0, total or prompt + (completion or 0), cached)
        return usage, whole and (complete or bool(_LAST_EVENT.search(self._tail)))
