"""`--dry-run`: what the calls would cost, which limit would bind, and for how long."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable

import click

from ... import Provider, Session
from ..._core.limits import Limit
from ..._http import Quote
from .groups import RowGroup
from .jobs import job_slots
from .messages import duration, printable

# Nothing is known of the answers yet, so a forecast assumes these, and says so.
ANSWER_TOKENS, ANSWER_SECONDS = 200, 5
JOB_SECONDS, POLLS = 20, 2
PROMPT_SHARE = 0.5  # of a first estimate, which is pessimistic, that a prompt turns out to count
SUGGESTED_CEILING = 256


class _Load:
    """What a set of calls takes from each of a provider's budgets."""

    def __init__(self, provider: Provider, are_jobs: bool) -> None:
        self._provider, self._are_jobs = provider, are_jobs
        self._seconds = JOB_SECONDS if are_jobs else ANSWER_SECONDS
        self._taken: dict[tuple[Limit, str | None], float] = defaultdict(float)
        self.reserved = 0

    def add(self, quote: Quote, rows: int) -> None:
        self.reserved += quote.prompt + quote.ceiling
        refund = self._provider.tokens and self._provider.tokens.refund
        used = quote.prompt * PROMPT_SHARE + min(quote.ceiling, ANSWER_TOKENS * rows)
        amounts = dict(quote.amounts)
        if self._are_jobs:
            amounts |= {"jobs": 1, "requests": amounts.get("requests", 0) + POLLS}
        for limit in self._provider.limits:
            amount = amounts.get(limit.unit, 0)
            if refund and limit.unit == "tokens" and limit.per and limit.per > ANSWER_SECONDS:
                # What is reserved and not used is held only until the answer comes.
                amount -= max(0, amount - used) * (1 - ANSWER_SECONDS / limit.per)
            self._taken[limit, quote.model if "model" in limit.scope else None] += amount

    def slowest(self, calls: int, concurrency: int) -> tuple[float, str]:
        """Give the seconds that the calls take, and what makes them take so long."""
        rounds = math.ceil(calls / concurrency) - 1  # The first round leaves at once.
        waits: list[tuple[float, str]] = [(rounds * self._seconds, f"--concurrency {concurrency}")]
        for (limit, model), amount in self._taken.items():
            rounds = math.ceil(amount / limit.limit) - 1
            name = f"{limit} for {model}" if model else str(limit)
            waits.append((rounds * (limit.per or self._seconds), name))
        wait, name = max(waits)
        return wait + self._seconds, name if wait else "none"


def forecast(api: Session, groups: Iterable[RowGroup], concurrency: int, are_jobs: bool) -> None:
    provider, first = api.provider, ""
    plain, capped, totals = _Load(provider, are_jobs), _Load(provider, are_jobs), Counter[str]()
    for group in groups:
        call, rows, body = group.calls[0], len(group.calls), group.body and json.loads(group.body)
        first = first or f"{call.custom_id} {call.method} {call.url} {(group.body or b'').decode()}"
        plain.add(quote := api.quote(call.method, call.url, json=body), rows)
        totals.update(calls=1, rows=rows, prompt=quote.prompt, uncapped=quote.default_ceiling)
        if quote.default_ceiling and body and (ceiling := SUGGESTED_CEILING * rows) < quote.ceiling:
            quote = api.quote(call.method, call.url, json=body | {"max_tokens": ceiling})
        capped.add(quote, rows)
    if provider.tokens and provider.tokens.fit:
        plain = capped
    calls = totals["calls"]
    seconds, binding = plain.slowest(calls, concurrency) if calls else (0, "none")
    assumed = f"an answer takes {ANSWER_SECONDS} s and up to {ANSWER_TOKENS} tokens"
    if are_jobs:
        assumed = f"a job takes {JOB_SECONDS} s and {POLLS} polls"
    lines = [
        f"Calls: {calls:,}" + (f", for {totals['rows']:,} rows" if totals["rows"] > calls else ""),
        f"First: {first or 'none'}",
        f"Tokens to reserve: {plain.reserved:,}, of which {totals['prompt']:,} for prompts",
        f"Binding limit: {binding}",
        f"Expected time: {duration(seconds)}, if {assumed}",
    ]
    if job_slots(provider) and not are_jobs:
        lines.append("If these calls start jobs, add --poll, as in --poll '/v1/jobs/{id}'.")
    if provider.tokens is None:
        del lines[2]
    if not provider.limits or any(limit.limit == math.inf for limit in provider.limits):
        lines.append("Limits that the server has yet to tell are left out: see --requests.")
    if plain.reserved > capped.reserved:
        lines.append(
            f"{totals['uncapped']:,} calls set no max_tokens. --max-tokens {SUGGESTED_CEILING} "
            f"would reserve {plain.reserved - capped.reserved:,} fewer tokens and take "
            f"{duration(capped.slowest(calls, concurrency)[0])}."
        )
    click.echo("\n".join(map(printable, [*lines, "Nothing was sent."])))
