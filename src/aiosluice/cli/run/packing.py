"""`--pack`: several rows' prompts as one JSON object, answered by an object with the same ids."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..._reuse.faults import ABOUT_CONTENT
from ...providers._endpoints import field_at, whole_number, with_field
from .answers import as_text, text_of, with_text
from .bodies import Body, shape_of
from .recipe import CEILING_FIELDS, compact
from .replies import RawReply

INSTRUCTIONS = (
    "The last user message is a JSON object from ids to separate requests. Answer each as if it "
    "had come alone: all other instructions apply to each answer. Reply with only a JSON object "
    "from the same ids to the answers."
)
LONG_TEXT = 200  # characters; a --prompt that begins or ends with this many has them sent once
TOKENS_AROUND_AN_ANSWER = 8  # for its id, quotes and indentation, and its part of a fence
# With these, the reply could not be the object that is asked for, or could not be shared out.
OBSTACLES = (
    *("tools", "functions", "stop", "stop_sequences", "logprobs", "audio", "output_format"),
    *("response_format.json_schema", "text.format.schema", "output_config.format"),
    *("generationConfig.responseSchema", "generationConfig.responseJsonSchema"),
    "generationConfig.stopSequences",
)

_OPENING = re.compile(r'[{,](?=\s*"[rR]\d+"\s*:)')
_NAME = re.compile(r'\s*"([^"\\]*)"\s*:\s*')
_AFTER_VALUE = re.compile(r"\s*([,}])")
_decode = json.JSONDecoder(strict=False).raw_decode  # Models leave line breaks in strings.


class Packing:
    def __init__(self, size: int, start: str = "", end: str = "") -> None:
        """Every prompt begins with `start` and ends with `end`."""
        self.size = size
        self._start, self._end = (text if len(text) >= LONG_TEXT else "" for text in (start, end))
        self._instructions = INSTRUCTIONS
        for verb, text in ("begins", self._start), ("ends", self._end):
            if text:
                self._instructions += (
                    f"\nEach request {verb} with this text, left out of it:\n{text}"
                )

    def kind(self, url: str, body: Body) -> str | None:
        shape = shape_of(url)
        choices = body.get("n") or field_at(body, "generationConfig.candidateCount") or 1
        if shape.prompt_of(body) is None or choices != 1:
            return None
        if any(field_at(body, field) for field in OBSTACLES):
            return None
        return compact(shape.with_prompt(body, ""))

    def join(self, url: str, bodies: Sequence[Body]) -> Body:
        shape = shape_of(url)
        prompts = {
            _id(place): (shape.prompt_of(body) or "")
            .removeprefix(self._start)
            .removesuffix(self._end)
            for place, body in enumerate(bodies)
        }
        body = shape.with_prompt(bodies[0], json.dumps(prompts, ensure_ascii=False))
        for field in CEILING_FIELDS:
            if ceiling := whole_number(field_at(body, field)):
                body = with_field(body, field, (ceiling + TOKENS_AROUND_AN_ANSWER) * len(bodies))
        return shape.instructed(body, self._instructions)

    def split(self, reply: RawReply, rows: int) -> list[Any]:
        pairs = _pairs(text_of(reply.document) or "")
        times = Counter(name for name, _ in pairs)  # An id that comes twice has no clear answer.
        answers = {name: value for name, value in pairs if times[name] == 1 and value is not None}
        return [
            with_text(reply.document, as_text(answers[name])) if name in answers else None
            for name in map(_id, range(rows))
        ]

    def dump(self, part: Any) -> str:
        return json.dumps(part)

    def may_pass_if_smaller(self, refusal: RawReply) -> bool:
        return refusal.status in ABOUT_CONTENT


def _id(place: int) -> str:
    return f"r{place + 1}"


def _pairs(text: str) -> list[tuple[str, Any]]:
    """The whole pairs of the last object of ids in a text, even if that object is cut off.

    What surrounds it is passed over: a Markdown fence, a remark, or the model's earlier drafts.
    Objects that follow each other directly, as in a list or one on a line, count as one.
    """
    pairs: list[tuple[str, Any]] = []
    at = 0
    while opening := _OPENING.search(text, at):
        if opening[0] == "{" and text[at : opening.start()].strip() not in ("", ","):
            pairs = []
        at = opening.end()
        with suppress(ValueError, RecursionError):
            while name := _NAME.match(text, at):
                value, end = _decode(text, name.end())
                if not (after := _AFTER_VALUE.match(text, end)):
                    break
                pairs.append((name[1].lower(), value))
                at = after.end()
                if after[1] == "}":
                    break
    return pairs
