"""Userbot's two APIs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import inf

from .._core.errors import NeverFits
from ._base import Auth, Provider, Request, Retry, Tokens, published
from ._replies import Reply, Verdict, judge


def _check_tools(most: int, request: Request) -> None:
    tools = request.body.get("tools") if isinstance(request.body, dict) else None
    if tools and isinstance(tools, list | tuple) and len(tools) > most:
        message = f"has {len(tools):,} tools but userbot allows {most:,} a request. Send fewer."
        raise NeverFits(message, unit="tools", needed=len(tools), limit=most)


def _judge(budget_codes: tuple[str, ...] | None, reply: Reply) -> Verdict:
    code = reply.body.get("code") or reply.error.get("code")
    final = code and (budget_codes is None or code in budget_codes)
    if reply.status == 402 or (reply.status == 429 and final):
        return "spent"
    if reply.status == 500:  # the vendor says to send it again
        return "unavailable"
    return "answer" if reply.status in (400, 401, 403, 451) else judge(reply)


def userbot(
    requests: float | None = None,
    tokens: float | None = None,
    per: float = 60,
    fit_max_tokens: bool = False,
    *,
    auth: Auth = Auth(),
    tokenizer: Callable[[str], int] | None = None,
    attachment_tokens: int = 1000,
    ceiling_fields: tuple[str, ...] = ("max_tokens",),
    budget_codes: tuple[str, ...] | None = None,
    refusals_count: bool = True,
    restamp: bool = False,
    max_body: int = 30_000_000,
    max_tools: int = 128,
    max_inputs: float = inf,
    max_input_tokens: float = inf,
) -> Provider:
    """The LLM API: 500 requests and 60,000 tokens a minute, for each workspace and model.

    Args:
        requests, tokens, per: Your own limits, in place of the published ones.
        fit_max_tokens: Choose `max_tokens` for calls that set none. A cut answer is asked again.
        auth: Where the key goes.
        tokenizer: Counts a text's tokens, in place of the estimate.
        attachment_tokens: Reserved for each image, sound or file, until usage tells its cost.
        ceiling_fields: The spellings of `max_tokens` that the server reads. It documents only that.
        budget_codes: The codes of a 429 that mean spent credit. By default, any code does.
        refusals_count: A 429 spends a request too.
        restamp: A corrected reservation counts from the call's end, not its start.
        max_body, max_tools: Larger requests raise `NeverFits` without being sent.
        max_inputs, max_input_tokens: The most texts, and tokens, that `embed` puts in a request.
    """
    return Provider(
        "userbot",
        published(requests, 500, per, "requests", "account", "model"),
        published(tokens, 60_000, per, "tokens", "account", "model"),
        auth=auth,
        tokens=Tokens(
            16_384,
            restamp=restamp,
            attachment=attachment_tokens,
            fit=fit_max_tokens,
            tokenizer=tokenizer,
            ceiling_fields=ceiling_fields,
            fit_option="fit_max_tokens=True",
        ),
        retry=Retry(),  # as the vendor advises
        max_body=max_body,
        max_inputs=max_inputs,
        max_input_tokens=max_input_tokens,
        refusals_count=refusals_count,
        shrinks=True,
        cost=partial(_check_tools, max_tools),
        judge=partial(_judge, budget_codes),
    )


def _judge_platform(reply: Reply) -> Verdict:
    return "answer" if reply.status in (401, 403) else judge(reply)


def userbot_platform(
    requests: float | None = None, per: float = 60, *, auth: Auth = Auth()
) -> Provider:
    """The platform API. Its limit for each key is unpublished, and learned from headers."""
    limits = [] if requests is None else [published(requests, 0, per, "requests", "key")]
    return Provider("userbot_platform", *limits, auth=auth, retry=Retry(), judge=_judge_platform)
