"""OpenRouter."""

from __future__ import annotations

from collections.abc import Callable

from .._core.limits import Rate
from ._base import Auth, Provider, Tokens
from ._endpoints import model_calls_only
from ._hidden import ErrorsIn200
from ._replies import OVERLOADED, Reply, Verdict, judge


def _judge(reply: Reply) -> Verdict:
    if reply.status == 402:  # With a wait, the credit is only held by the calls in flight.
        return "throttled" if "retry-after" in reply.headers else "spent"
    if reply.status == 429 and "free-models-per-day" in reply.message:
        return "spent"
    return "unavailable" if reply.status == OVERLOADED else judge(reply)


def openrouter(
    requests: float | None = None,
    tokens: float | None = None,
    per: float = 60,
    *,
    auth: Auth = Auth(),
    tokenizer: Callable[[str], int] | None = None,
) -> Provider:
    """Limits that you give are for the account, over all its keys and models.

    A 429 pauses only its own model. `tokenizer` counts a text's tokens.
    """
    given = {"requests": requests, "tokens": tokens}
    return Provider(
        "openrouter",
        *(Rate(n, per, unit, ("account",)) for unit, n in given.items() if n is not None),
        base_url="https://openrouter.ai/api",
        scope=("account", "model"),
        auth=auth,
        tokens=Tokens(tokenizer=tokenizer, endpoint=model_calls_only),
        resend=True,
        judge=_judge,
        errors_in_200=ErrorsIn200(("/completions", "/responses", "/messages", "/embeddings")),
    )
