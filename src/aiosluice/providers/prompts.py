"""Reading a model call's request: what it sends, what it may generate, and a first estimate."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

CEILINGS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_SCHEMAS = frozenset({"tools", "functions", "response_format", "text"})
_OPTIONS = frozenset({"model", "user", "metadata", "stream_options", "stop", "encoding_format"})
_IMAGES = ("image", "image_url", "input_image")
_GENERATES = ("/completions", "/messages", "/responses")
_READS_ONLY = ("/embeddings", "/moderations", "/count_tokens", "/input_tokens", "/rerank")
_BASE64 = re.compile(r"[A-Za-z0-9+/_\-\r\n]{128}")


class Prompt(NamedTuple):
    guess: float  # pessimistic tokens, attachments aside
    least: float  # optimistic tokens
    script: int  # 0 for Latin text, higher the more of it lies outside
    attachments: int


def generates(path: str, body: dict[str, Any]) -> bool:
    path = path.rstrip("/")
    if path.endswith(_READS_ONLY):
        return False
    return path.endswith(_GENERATES) or "messages" in body or not body.keys().isdisjoint(CEILINGS)


def whole_number(value: object) -> int | None:
    """A count from a JSON document, which may hold anything."""
    return int(value) if type(value) in (int, float) and 0 <= value < 1e15 else None  # type: ignore[call-overload, operator]


def ceiling_of(body: dict[str, Any]) -> int | None:
    given = [whole_number(body[name]) for name in CEILINGS if name in body]
    return max((ceiling for ceiling in given if ceiling is not None), default=None)


def measure(body: dict[str, Any], tokenizer: Callable[[str], int] | None) -> Prompt:
    """Guess two characters a token, and half a token more for each extra byte of UTF-8."""
    texts: list[str] = []
    pending: list[Any] = []
    structure = attachments = 0
    for name, value in body.items():
        if name in _SCHEMAS and value:
            texts.append(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str))
        elif name not in _OPTIONS and isinstance(value, str | list | tuple | dict):
            pending.append(value)
    for value in pending:  # which grows as it is read
        if isinstance(value, str):
            if value.startswith("data:") and ";base64," in value[:200]:
                attachments += 1
            else:
                texts.append(value)
        elif isinstance(value, dict):
            if value.get("type") in _IMAGES:
                attachments += 1
                continue
            structure += 2 * len(value)
            for name, item in value.items():
                if name in ("data", "file_data") and isinstance(item, str) and _BASE64.match(item):
                    attachments += 1
                elif name != "role" and name != "type":
                    pending.append(item)
        elif isinstance(value, list | tuple):
            pending += value
        else:  # a number, such as a token's id
            structure += 1
    text = "\n".join(texts)
    extra = 0 if text.isascii() else len(text.encode(errors="replace")) - len(text)
    script = round(4 * extra / len(text)) if extra else 0
    if tokenizer:
        count = tokenizer(text)
        return Prompt(count + structure, count, script, attachments)
    return Prompt(len(text) / 2 + extra / 2 + structure, len(text) / 6, script, attachments)


class Calibration:
    """How one model's reported prompt sizes relate to our guesses, for one kind of script."""

    __slots__ = ("_guessed", "_miss", "_reported", "slope")

    def __init__(self) -> None:
        self._guessed = self._reported = 0.0
        self._miss = 0.0  # the worst recent underestimate, which covers any fixed overhead
        self.slope = 1.0

    def learn(self, guess: float, reported: float) -> None:
        self._guessed = 0.95 * self._guessed + guess
        self._reported = 0.95 * self._reported + reported
        # Bounded, since the overhead on a tiny prompt says nothing about a long one.
        self.slope = min(self._reported / self._guessed, 3)
        self._miss = max(0.97 * self._miss, reported - self.slope * guess)

    def estimate(self, guess: float) -> float:
        return 1.05 * self.slope * guess + self._miss + 1
