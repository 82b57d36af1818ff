"""Google's Gemini API."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import inf
from typing import Any

from ._base import Auth, Provider, Tokens, published
from ._endpoints import CEILINGS, Endpoint, model_calls_only
from ._hidden import ErrorsIn200
from ._usage import Usage

_CEILING = "generationConfig.maxOutputTokens"
_SNAKE_CEILING = "generation_config.max_output_tokens"


def _endpoint(method: str, path: str) -> Endpoint:
    if "/openai/" in path:
        return model_calls_only(method, path)
    if method == "POST" and path.endswith("/interactions"):
        return Endpoint("answer", ceiling_field=_SNAKE_CEILING)
    model, _, action = path.rpartition("/")[2].partition(":")
    if action in ("generateContent", "streamGenerateContent"):
        return Endpoint("answer", model, action == "streamGenerateContent", _CEILING)
    if action in ("embedContent", "batchEmbedContents"):
        return Endpoint("prompt", model)
    return Endpoint("request", model) if action.startswith("predict") else Endpoint("nothing")


def _translate_usage(report: Mapping[str, Any]) -> Mapping[str, Any]:
    prompt = report.get("promptTokenCount", report.get("total_input_tokens"))
    return {"prompt_tokens": prompt, "total_tokens": report.get("totalTokenCount"), **report}


def _reserve(prompt: int, ceiling: int) -> Mapping[str, float]:
    return {"tokens": prompt}


def _settle(usage: Usage, model: str | None) -> Mapping[str, float]:
    return {"tokens": usage.prompt or usage.total}


def gemini(
    requests: float | None = None,
    tokens: float | None = None,
    per: float = 60,
    *,
    auth: Auth = Auth("x-goog-api-key", ""),
    tokenizer: Callable[[str], int] | None = None,
    max_inputs: float = inf,
) -> Provider:
    """`tokens` are input tokens, for each project and model. The answer is not charged.

    No header tells the limits, so give your own. `tokenizer` counts a text's tokens.
    `max_inputs` is the most texts that `embed` puts in a request.
    """
    return Provider(
        "gemini",
        published(requests, inf, per, "requests", "account", "model"),
        published(tokens, inf, per, "tokens", "account", "model"),
        base_url="https://generativelanguage.googleapis.com",
        auth=auth,
        tokens=Tokens(
            tokenizer=tokenizer,
            reserve=_reserve,
            settle=_settle,
            endpoint=_endpoint,
            ceiling_fields=(*CEILINGS, _CEILING, _SNAKE_CEILING),
            usage_fields=("usageMetadata", "usage"),
            translate_usage=_translate_usage,
        ),
        max_inputs=max_inputs,
        shrinks=requests is not None and tokens is not None,
        errors_in_200=ErrorsIn200(),
    )
