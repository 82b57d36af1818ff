"""Azure OpenAI."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from math import inf

from .._core.limits import Rate, check_number
from ._base import Auth, Provider, Tokens, published
from ._endpoints import Endpoint, model_calls_only
from ._hidden import ErrorsIn200
from ._openai import NEWER_CEILINGS_FIRST, judge_openai

_DEPLOYMENT = re.compile(r"/deployments/([^/]+)/")


def _endpoint(method: str, path: str) -> Endpoint:
    named = _DEPLOYMENT.search(path)
    if not named:
        return model_calls_only(method, path)
    return replace(model_calls_only(method, path[named.end() - 1 :]), model=named[1])


def _share(whole: Rate, interval: float) -> list[Rate]:
    """The same rate over about `interval` seconds, in a whole number of requests."""
    count = max(1, whole.limit * interval // whole.per) if whole.limit < inf else inf
    per = count * whole.per / whole.limit
    return [replace(whole, limit=count, per=per)] if count < whole.limit else []


def azure_openai(
    requests: float | None = None,
    tokens: float | None = None,
    per: float = 60,
    *,
    interval: float = 1,
    default_max_tokens: int = 0,
    auth: Auth = Auth("api-key", ""),
    tokenizer: Callable[[str], int] | None = None,
    max_inputs: float = inf,
    max_input_tokens: float = inf,
) -> Provider:
    """Charges each deployment the prompt plus `max_tokens`, and documents no refund.

    Args:
        requests, tokens, per: A deployment's limits. Those left out are learned from the server.
        interval: The seconds over which the server checks the request rate: 1 or 10.
        default_max_tokens: Reserved for the answer of a call that sets no ceiling.
        auth: Where the key goes. `Auth()` sends a Microsoft Entra token.
        tokenizer: Counts a text's tokens, in place of the estimate.
        max_inputs, max_input_tokens: The most texts, and tokens, that `embed` puts in a request.
    """
    check_number("interval", interval, zero=False)
    whole = published(requests, inf, per, "requests", "account", "model")
    return Provider(
        "azure_openai",
        whole,
        *_share(whole, interval),
        published(tokens, inf, per, "tokens", "account", "model"),
        auth=auth,
        tokens=Tokens(
            default_max_tokens,
            refund=False,
            tokenizer=tokenizer,
            endpoint=_endpoint,
            ceiling_fields=NEWER_CEILINGS_FIRST,
        ),
        window=per,
        max_inputs=max_inputs,
        max_input_tokens=max_input_tokens,
        refusals_count=True,
        resend=True,
        judge=judge_openai,
        errors_in_200=ErrorsIn200(),
    )
