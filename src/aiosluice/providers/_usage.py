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
    """The tokens that a reply reports."""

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


class UsageReader:
    """Of a stream's reports it keeps each field's highest, as their counts are cumulative."""

    __slots__ = ("_chunks", "_plain", "_report", "_size")

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._size = 0
        self._plain: bool | None = None  # one JSON object, and not a stream
        self._report: dict[str, Any] = {}

    def feed(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self._size += len(chunk)
        if self._size > _BATCH:
            # The tail is read twice, which does no harm, so that an object may straddle two scans.
            self._chunks, self._size = [self._scan()[-_SPAN:]], 0

    def _scan(self) -> bytes:
        data = b"".join(self._chunks)
        plain = self._plain = self._plain or (
            self._plain is None and data[:16].lstrip()[:1] == b"{"
        )
        at = found = 0
        while match := _USAGE.search(data, at):
            at, found = match.end(), found + 1
            text = data[at - 1 : at + _SPAN].decode("latin-1")
            try:
                report = _decode(text if plain else text.replace("\ndata:", ""))[0]
            except (ValueError, RecursionError):
                continue
            if not plain:
                counts = {
                    name: _count(value) for name, value in report.items() if type(value) is int
                }
                report = self._report | {
                    n: max(c, self._report.get(n, 0)) for n, c in counts.items()
                }
            self._report = report
        # In one object, all reports but one are a part of the answer, such as a tool's arguments.
        if found > 1 and plain and isinstance(whole := parse_json(data), dict):
            self._report = whole["usage"] if isinstance(whole.get("usage"), dict) else {}
        return data

    def result(self, complete: bool) -> tuple[Usage | None, bool]:
        """The usage seen, and whether it is final. A cut stream's is only after its last event."""
        data, report = self._scan(), self._report
        get = report.get
        prompt, total = get("prompt_tokens"), _count(get("total_tokens"))
        completion, cached = get("completion_tokens"), 0
        if prompt is None:
            prompt, completion = get("input_tokens"), get("output_tokens")
            if type(prompt) is not int and not total:
                return None, False
            cached = _count(get("cache_read_input_tokens"))
            prompt = _count(prompt) + cached + _count(get("cache_creation_input_tokens"))
        final = bool(total) or type(completion) is int
        prompt, completion = _count(prompt), _count(completion)
        usage = Usage(prompt, completion, total or prompt + completion, cached)
        return usage, final and (complete or bool(_LAST_EVENT.search(data[-_SPAN:])))


def _count(value: Any) -> int:
    return value if type(value) is int and 0 <= value < 10**15 else 0
