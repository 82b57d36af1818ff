"""Reading a model call's request: what it sends, what it may generate, and a first estimate."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

CEILINGS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_SCHEMAS = frozenset({"tools", "functions", "response_format", "text"})
_CONTENT = (list, str, dict, tuple)
_FILES = frozenset({"data", "file_data"})
_OPTIONS = frozenset(
    {*CEILINGS, "model", "user", "metadata", "stream_options", "stop", "encoding_format"}
)
_IMAGES = ("image", "image_url", "input_image")
_GENERATES = ("/completions", "/messages", "/responses")
_READS_ONLY = ("/embeddings", "/moderations", "/count_tokens", "/input_tokens", "/rerank")
_BASE64 = re.compile(r"[A-Za-z0-9+/_\-\r\n]{128}")


@dataclass(slots=True)
class Prompt:
    guess: float  # pessimistic tokens, attachments aside
    least: float  # optimistic tokens
    script: int  # 0 for Latin text, higher the more of it lies outside
    attachments: int


@lru_cache(256)
def _generates_by_path(path: str) -> bool | None:
    path = path.rstrip("/")
    return not path.endswith(_READS_ONLY) and (path.endswith(_GENERATES) or None)


def generates(path: str, body: dict[str, Any]) -> bool:
    known = _generates_by_path(path)
    return "messages" in body or not body.keys().isdisjoint(CEILINGS) if known is None else known


def whole_number(value: Any) -> int | None:
    """A count from a JSON document, which may hold anything."""
    kind = type(value)
    return int(value) if (kind is int or kind is float) and 0 <= value < 10**15 else None


def ceiling_of(body: dict[str, Any]) -> int | None:
    highest = None
    for name in CEILINGS:
        if name in body and (ceiling := whole_number(body[name])) is not None:
            highest = max(ceiling, highest) if highest else ceiling
    return highest


def measure(body: dict[str, Any], tokenizer: Callable[[str], int] | None) -> Prompt:
    """Guess two characters a token, and half a token more for each extra byte of UTF-8."""
    texts: list[str] = []
    pending: list[Any] = []
    structure = attachments = 0
    for name, value in body.items():
        if name in _OPTIONS or not value:
            continue
        if name in _SCHEMAS:
            texts.append(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str))
        elif isinstance(value, _CONTENT):
            pending.append(value)
    for value in pending:  # which grows as it is read
        if isinstance(value, str):
            if value[:5] == "data:" and ";base64," in value[:200]:
                attachments += 1
            else:
                texts.append(value)
        elif isinstance(value, dict):
            if "type" in value and value["type"] in _IMAGES:
                attachments += 1
                continue
            structure += 2 * len(value)
            for name, item in value.items():
                if name in _FILES and isinstance(item, str) and _BASE64.match(item):
                    attachments += 1
                elif name != "role" and name != "type":
                    pending.append(item)
        elif isinstance(value, _CONTENT):
            pending += value
        else:  # a number, such as a token's id
            structure += 1
    text = "\n".join(texts)
    size = len(text)
    extra = 0 if text.isascii() else len(text.encode(errors="replace")) - size
    script = round(4 * extra / size) if extra else 0
    if tokenizer:
        count = tokenizer(text)
        return Prompt(count + structure, count, script, attachments)
    return Prompt((size + extra) / 2 + structure, size / 6, script, attachments)


class Calibration:
    """How one model's reported prompt sizes relate to our guesses, for one kind of script."""

    __slots__ = ("_guessed", "_last_miss", "_miss", "_reported", "slope")

    def __init__(self) -> None:
        self._guessed = self._reported = self._last_miss = 0.0
        self._miss = 0.0  # the worst recent underestimate, which covers any fixed overhead
        self.slope = 1.0

    def learn(self, guess: float, reported: float) -> None:
        self._guessed = 0.95 * self._guessed + guess
        # Bounded, since what the server adds to a short prompt says nothing about a long one.
        self._reported = 0.95 * self._reported + (reported if reported < 3 * guess else 3 * guess)
        slope = self.slope = self._reported / self._guessed
        miss, earlier, last = reported - slope * guess, 0.97 * self._miss, self._last_miss
        self._last_miss = miss
        if miss > guess + 64:  # more than the text explains: believe it once it happens twice
            miss = min(miss, last)
        self._miss = miss if miss > earlier else earlier

    def estimate(self, guess: float) -> float:
        return 1.05 * self.slope * guess + self._miss + 1
