"""Finding the usage in a reply, plain or streamed, without holding the reply."""

from __future__ import annotations

import json
import re
from typing import NamedTuple

from .prompts import whole_number

# Inside a JSON string the quotes would be escaped, so an answer's text cannot match.
_USAGE = re.compile(rb'"usage"\s{0,64}:\s{0,64}\{')
_LAST_EVENT = re.compile(rb'\[DONE\]|"choices":\s*\[\]|"message_delta"|"output_tokens_details"')
_SPAN = 8192  # a usage object is shorter than this
_BATCH = 65_536
_decode = json.JSONDecoder().raw_decode


class Usage(NamedTuple):
    prompt: int  # cached tokens included
    completion: int
    total: int
    cached: int = 0  # read from a cache, where the vendor reports them apart


class UsageReader:
    """Of several reports it keeps each field's highest, as counts in a stream are cumulative."""

    __slots__ = ("_chunks", "_fields", "_size", "_tail")

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._size = 0
        self._tail = b""
        self._fields: dict[str, int] = {}

    def feed(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._size += len(chunk)
        if self._size > _BATCH:
            self._scan()

    def _scan(self) -> None:
        # The tail is read twice, which does no harm, so that an object may straddle two scans.
        data = b"".join([self._tail, *self._chunks])
        self._chunks, self._size, self._tail = [], 0, data[-_SPAN:]
        fields = self._fields
        for match in _USAGE.finditer(data):
            start = match.end() - 1
            text = data[start : start + _SPAN].decode("latin-1").replace("\ndata:", "")
            try:
                report = _decode(text)[0]
            except (ValueError, RecursionError):
                continue
            for name, value in report.items():
                if (count := whole_number(value)) is not None and count >= fields.get(name, 0):
                    fields[name] = count

    def result(self, complete: bool) -> tuple[Usage | None, bool]:
        """The usage seen, and whether it is final. A cut stream's is only after its last event."""
        self._scan()
        fields = self._fields
        prompt = fields.get("prompt_tokens", fields.get("input_tokens"))
        completion = fields.get("completion_tokens", fields.get("output_tokens"))
        total = fields.get("total_tokens")
        if total is None and prompt is None:
            return None, False
        cached = fields.get("cache_read_input_tokens", 0)
        prompt = (prompt or 0) + cached + fields.get("cache_creation_input_tokens", 0)
        whole = total is not None or completion is not None
        usage = Usage(prompt, completion or 0, max(total or 0, prompt + (completion or 0)), cached)
        return usage, whole and (complete or bool(_LAST_EVENT.search(self._tail)))
