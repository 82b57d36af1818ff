"""`--dry-run`: what the calls would cost, which limit would bind, and for how long."""

import json
import math
from collections import Counter, defaultdict

import click

from ... import Provider, Session
from ..._core.limits import Limit
from ..._http import Quote
from .inputs import Calls
from .messages import duration, printable

# Nothing is known of the answers yet, so a forecast assumes these, and says so.
ANSWER_TOKENS, ANSWER_SECONDS = 200, 5
PROMPT_SHARE = 0.5  # of a first estimate, which is pessimistic, that a prompt turns out to count
SUGGESTED_CEILING = 256


class _Load:
    """What a set of calls takes from each of a provider's budgets."""

    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._taken: dict[tuple[Limit, str | None], float] = defaultdict(float)
        self.reserved = 0

    def add(self, quote: Quote) -> None:
        self.reserved += quote.prompt + quote.ceiling
        refund = self._provider.tokens and self._provider.tokens.refund
        used = quote.prompt * PROMPT_SHARE + min(quote.ceiling, ANSWER_TOKENS)
        for limit in self._provider.limits:
            amount = quote.amounts.get(limit.unit, 0)
            if refund and limit.unit == "tokens" and limit.per and limit.per > ANSWER_SECONDS:
                # What is reserved and not used is held only until the answer comes.
                amount -= max(0, amount - used) * (1 - ANSWER_SECONDS / limit.per)
            self._taken[limit, quote.model if "model" in limit.scope else None] += amount

    def slowest(self, calls: int, concurrency: int) -> tuple[float, str]:
        """Give the seconds that the calls take, and what makes them take so long."""
        rounds = math.ceil(calls / concurrency) - 1  # The first round leaves at once.
        waits: list[tuple[float, str]] = [(rounds * ANSWER_SECONDS, f"--concurrency {concurrency}")]
        for (limit, model), amount in self._taken.items():
            rounds = math.ceil(amount / limit.limit) - 1
            name = f"{limit} for {model}" if model else str(limit)
            waits.append((rounds * (limit.per or ANSWER_SECONDS), name))
        wait, name = max(waits)
        return wait + ANSWER_SECONDS, name if wait else "none"


def forecast(api: Session, calls: Calls, concurrency: int) -> None:
    provider = api.provider
    plain, capped, totals = _Load(provider), _Load(provider), Counter[str]()
    for call in calls:
        body = call.body and json.loads(call.body)
        plain.add(quote := api.quote(call.method, call.url, json=body))
        totals.update(prompt=quote.prompt, uncapped=quote.default_ceiling)
        if quote.default_ceiling and body:
            quote = api.quote(call.method, call.url, json=body | {"max_tokens": SUGGESTED_CEILING})
        capped.add(quote)
    if provider.tokens and provider.tokens.fit:
        plain = capped
    seconds, binding = plain.slowest(calls.count, concurrency)
    first = calls[1]
    lines = [
        f"Calls: {calls.count:,}",
        f"First: {first.custom_id} {first.method} {first.url} {(first.body or b'').decode()}",
        f"Tokens to reserve: {plain.reserved:,}, of which {totals['prompt']:,} for prompts",
        f"Binding limit: {binding}",
        f"Expected time: {duration(seconds)}, "
        f"if an answer takes {ANSWER_SECONDS} s and up to {ANSWER_TOKENS} tokens",
    ]
    if provider.tokens is None:
        del lines[2]
    if not provider.limits or any(limit.limit == math.inf for limit in provider.limits):
        lines.append("Limits that the server has yet to tell are left out: see --requests.")
    if plain.reserved > capped.reserved:
        lines.append(
            f"{totals['uncapped']:,} calls set no max_tokens. --max-tokens {SUGGESTED_CEILING} "
            f"would reserve {plain.reserved - capped.reserved:,} fewer tokens and take "
            f"{duration(capped.slowest(calls.count, concurrency)[0])}."
        )
    click.echo("\n".join(map(printable, [*lines, "Nothing was sent."])))
