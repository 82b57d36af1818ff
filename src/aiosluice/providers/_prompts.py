"""Measuring what a model call sends: its text, its token ids and its attachments."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_letters
from typing import Any

from .._core import jsontext

_OPTIONS = frozenset(
    {"model", "max_tokens", "user", "metadata", "stream_options", "stop", "encoding_format"}
)
_SCHEMAS = frozenset({"tools", "functions", "response_format", "text"})
_CONTENT = (list, str, dict, tuple)
_LABELS = frozenset({"role", "type", "cache_control"})
_IMAGES = ("image", "image_url", "input_image")
# The server reads these fields as text, even if they hold base64.
_TEXTS = frozenset({"content", "text", "input", "prompt", "system", "instructions", "output"})
_FILES = frozenset({"data", "file_data"})
_LINKS = frozenset({"file_id", "file_url", "file_uri", "fileUri"})
_BASE64 = re.compile(r"[A-Za-z0-9+/_\-\r\n]{128}")
_LONG = 2000  # characters, below which base64 in an unknown field is cheap enough as text

_SHORT = 32  # characters, below which only a text's script is looked at
_SAMPLE = 100  # about this many characters, evenly spaced, tell a text's kind
_MIDDLE = 300  # English has a "the" within this many characters of the middle of a longer text
_LETTER, _SPACE, _SYMBOL = range(3)
# The class of each byte. A character outside ASCII has become "?" by then, and counts as a letter.
_CLASSES = bytes(
    _LETTER if c in ascii_letters + "?" else _SPACE if c <= " " else _SYMBOL
    for c in map(chr, range(256))
)


@dataclass(slots=True)
class Prompt:
    """The three sizes are those of the text alone, in tokens."""

    guess: float  # pessimistic
    least: float  # optimistic
    most: float  # no tokenizer gives more
    kind: int = 0  # texts of one kind have about the same tokens for each character
    ids: int = 0  # tokens that were sent as numbers, and so need no estimate
    attachments: int = 0
    # The server adds about the same input to calls with the same fields, tools and media.
    fields: tuple[str, ...] = ()
    media: tuple[str, ...] = ()


def measure(body: dict[str, Any], tokenizer: Callable[[str], int] | None) -> Prompt:
    texts: list[str] = []
    fields: list[str] = []
    media: list[str] = []
    pending: list[tuple[str, Any]] = []
    structure = ids = 0
    for name, value in body.items():
        if name in _OPTIONS or not isinstance(value, _CONTENT):
            continue
        fields.append(name)
        if name == "messages" and type(value) is list:
            for message in value:  # A role with text is the usual case, and is taken at once.
                content = type(message) is dict and len(message) == 2 and message.get("content")
                if type(content) is list and len(content) == 1 and (text := _text_of(content[0])):
                    content, structure = text, structure + 4
                if type(content) is str and content[:5] != "data:":
                    texts.append(content)
                    structure += 4
                else:
                    pending.append((name, message))
        elif name not in _SCHEMAS:
            pending.append((name, value))
        elif value:
            texts.append(jsontext.compact(value))
            fields += _tool_types(value)
    for name, value in pending:  # which grows as it is read
        if isinstance(value, str):
            if medium := _medium(name, value):
                media.append(medium)
            else:
                texts.append(value)
        elif isinstance(value, dict):
            if "type" in value and value["type"] in _IMAGES:
                media.append("image")
                continue
            structure += 2 * len(value)
            pending += [item for item in value.items() if item[0] not in _LABELS]
        elif not isinstance(value, _CONTENT):
            structure += 1
        elif value and type(value[0]) is int and name in ("input", "prompt"):
            ids += len(value)
        else:
            pending += [(name, element) for element in value]

    text = "\n".join(texts)
    size = len(text)
    extra = 0 if text.isascii() else len(text.encode(errors="replace")) - size
    # A sample sorts the text by its script, its symbols, its spacing and its language.
    kind = symbols = 0
    if size >= _SHORT:
        sample = text[:: size // _SAMPLE | 1].encode("ascii", "replace").translate(_CLASSES)
        length = len(sample)
        symbols = 7 * sample.count(_SYMBOL) // length
        indented = 4 * sample.count(_SPACE) > length
        kind = 1 + indented + 2 * symbols
        if not symbols and size > _MIDDLE:
            start = size // 2 - _MIDDLE if size > 2 * _MIDDLE else 0
            kind += 40 if "the" in text[start : start + 2 * _MIDDLE] else 20
    if extra:
        kind += 100 * round(4 * extra / size)
    least = tokenizer(text) if tokenizer else size / 6
    guess = least if tokenizer else size * (0.5 + 0.05 * symbols) + 0.85 * extra
    return Prompt(
        guess + structure,
        least,
        (2 * guess if tokenizer else size + extra) + 2 * structure,
        kind,
        ids,
        len(media),
        tuple(fields),
        tuple(sorted(set(media))) if media else (),
    )


def _text_of(part: Any) -> str | None:
    """None unless the part is plain text."""
    text = type(part) is dict and len(part) == 2 and "type" in part and part.get("text")
    return text if type(text) is str and text[:5] != "data:" else None


def _tool_types(tools: Any) -> list[str]:
    """A tool that the server runs is told from the caller's own by its type, or its only field."""
    if not isinstance(tools, list | tuple):
        return []
    return sorted(
        {str(t.get("type") or (len(t) == 1 and [*t])) for t in tools if isinstance(t, dict)}
    )


def _medium(field: str, value: str) -> str | None:
    """The sort of attachment that a string holds or points to, or None if it is text."""
    if value.startswith("data:") and ";base64," in value[:200]:
        return value[5:200].partition("/")[0]
    if field in _TEXTS:
        return None
    if field in _LINKS or (field in _FILES and _BASE64.match(value)):
        return field
    if len(value) >= _LONG and _BASE64.match(value) and _BASE64.match(value, len(value) // 2):
        return str(field)
    return None
