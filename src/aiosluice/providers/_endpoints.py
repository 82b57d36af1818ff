"""What a request's method and path say about a model call, and where its body keeps the ceiling."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

CEILINGS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_ASK_FOR_USAGE = '"stream_options": {"include_usage": true}'
_READS = ("/embeddings", "/moderations", "/rerank")
_COUNTS = ("/count_tokens", "/input_tokens")
_STORAGE = frozenset({"files", "uploads", "batches", "fine_tuning", "vector_stores"})


@dataclass(frozen=True, slots=True)
class Endpoint:
    """What a model API does with the requests of one method and path."""

    spends: Literal[
        "answer",  # a request, the prompt and an answer
        "prompt",  # a request and the prompt
        "unknown",  # as "answer" if the body has messages or a ceiling, and otherwise as "prompt"
        "request",  # a request and no tokens
        "nothing",  # none of the provider's limits
    ]
    model: str | None = None  # if the path names it
    streams: bool = False  # the reply is a stream, whatever the body says
    ceiling_field: str | None = None  # this path's own name for the ceiling
    usage_option: str | None = None  # what a stream must ask for, or else it reports no usage


def openai_style(method: str, path: str) -> Endpoint:
    """The paths of OpenAI and Anthropic, which most model APIs copy."""
    path = path.rstrip("/")
    if method != "POST":
        return Endpoint("request")
    if path.endswith("/completions"):
        return Endpoint("answer", usage_option=_ASK_FOR_USAGE)
    if path.endswith("/responses"):
        return Endpoint("answer", ceiling_field="max_output_tokens")
    if path.endswith("/messages"):
        return Endpoint("prompt" if "/threads/" in path else "answer")
    if path.endswith(_READS):
        return Endpoint("prompt")
    if path.endswith(_COUNTS) or not _STORAGE.isdisjoint(path.split("/")):
        return Endpoint("request")
    return Endpoint("unknown", usage_option=_ASK_FOR_USAGE)


def model_calls_only(method: str, path: str) -> Endpoint:
    """As `openai_style`, for a vendor whose limits count only the calls that run a model."""
    endpoint = openai_style(method, path)
    return Endpoint("nothing") if endpoint.spends == "request" else endpoint


def plainly_model_calls(method: str, path: str) -> Endpoint:
    """As `openai_style`, for a service that may be no model API at all."""
    plain = path.rstrip("/").endswith(
        ("/completions", "/embeddings", "/v1/responses", "/v1/messages")
    )
    return openai_style(method, path) if plain else Endpoint("request")


def whole_number(value: Any) -> int | None:
    """A count from a JSON document, which may hold anything."""
    kind = type(value)
    return int(value) if (kind is int or kind is float) and 0 <= value < 10**15 else None


def field_at(document: Any, field: str) -> Any:
    """The value of a field, or None. A dot in its name descends."""
    for name in field.split("."):
        document = document.get(name) if isinstance(document, dict) else None
    return document


def with_field(document: Any, field: str, value: Any) -> dict[str, Any]:
    """A copy of the document with one field set. A dot in its name descends."""
    document = document if isinstance(document, dict) else {}
    name, _, rest = field.partition(".")
    return {**document, name: with_field(document.get(name), rest, value) if rest else value}


def ceiling_of(body: dict[str, Any], fields: Iterable[str]) -> int | None:
    """The highest ceiling that the body sets in any of these fields."""
    highest = None
    for field in fields:
        value = field_at(body, field) if "." in field else body.get(field)
        if value is not None and (ceiling := whole_number(value)) is not None:
            highest = max(ceiling, highest) if highest else ceiling
    return highest
