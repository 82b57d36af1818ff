"""What one call reserves, and what it is charged once its usage is known."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, inf

from .._core.errors import NeverFits
from .._core.text import describe, figure
from ..providers import Request, Usage
from ..providers._fitting import Fit
from ..providers._prompts import Calibration, Prompt, ceiling_of, generates, measure, whole_number
from ..providers._usage import UsageReader
from .origin import Origin

_CUT = re.compile(rb'"finish_reason"\s*:\s*"length"')


@dataclass(frozen=True)
class Quote:
    """What a call would reserve if it were admitted now."""

    model: str | None
    amounts: Mapping[str, float]
    prompt: int
    ceiling: int
    default_ceiling: bool  # the call set no `max_tokens`


class Pricing:
    """Estimates improve while a call waits, so `amounts` is asked again at its admission."""

    def __init__(
        self,
        origin: Origin,
        request: Request,
        model: str | None,
        tokens: float | None,
        cost: Mapping[str, float] | None,
    ) -> None:
        provider, units = origin.provider, origin.limiter.units
        self._origin, self._units, self._rules = origin, units, provider.tokens
        self._most, self.model = origin.most_tokens, model
        self.prompt: Prompt | None = None  # None if the call's tokens are not ours to estimate
        self.fit: Fit | None = None
        self.generates = self.unbounded = self.streams = False
        self.estimate = self.ceiling = 0  # as last priced; the ceiling is that of one choice
        self.choices = 1
        if request.size and request.size > provider.max_body:
            raise NeverFits(
                f"has a body of {request.size:,} bytes but {provider.name} allows "
                f"{figure(provider.max_body)}. Send less at a time.",
                unit="bytes",
                needed=request.size,
                limit=provider.max_body,
            )
        base = origin.default_amounts
        if provider.cost and (declared := provider.cost(request)):
            base = units.given(base, None, None, declared)
        if tokens is not None or cost:
            base = units.given(base, None, tokens, cost)
        if not units.all_have_defaults:
            units.require_all(base)
        self._base = base
        if self._rules:
            self._read(request, tokens is None and not (cost and "tokens" in cost))
        self.metered = bool(self.prompt or (self._rules and any(base[1:])))  # its usage is wanted

    def _read(self, request: Request, estimate: bool) -> None:
        rules, history = self._rules, self._origin.history
        assert rules
        body = request.body if isinstance(request.body, dict) else {}
        if self.model is None and isinstance(body.get("model"), str):
            self.model = body["model"]
        self.generates = request.method == "POST" and generates(request.url.path, body)
        self.streams = bool(body.get("stream"))
        if not estimate or not (body or self.generates):
            return
        self.prompt = measure(body, rules.tokenizer)
        if not body and request.size:  # a file or a form, which we do not read
            self.prompt = Prompt(request.size / 2, 0, -1, 0)
        if self.generates:
            ceiling = ceiling_of(body)
            self.unbounded = ceiling is None
            self.ceiling = rules.ceiling if ceiling is None else ceiling
            if "n" in body:
                self.choices = whole_number(body["n"]) or 1
            if rules.fit and self.unbounded and not self.streams and "messages" in body:
                self.fit = history.fits.get(self.model) or history.fits.add(self.model, Fit())

    def amounts(self) -> Sequence[float]:
        prompt, rules = self.prompt, self._rules
        if not prompt or not rules:
            return self._base
        known = self._origin.history.calibrations.get((self.model, prompt.script))
        text = known.estimate(prompt.guess) if known else prompt.guess
        self.estimate = ceil(text) + prompt.attachments * rules.attachment
        if self.fit:
            taken = self.estimate if self.estimate < self._most else self._least()
            room = max(1, min(rules.ceiling, (self._most - taken) / self.choices))
            self.ceiling = int(min(self.fit.ceiling(id(self), self._most), room))
        amounts = rules.reserve(self.estimate, self.ceiling * self.choices)
        if amounts.get("tokens", 0) > self._most:  # `check` has found that it may yet fit
            amounts = {**amounts, "tokens": self._most}
        return self._units.overlay(self._base, amounts)

    def offer(self) -> Sequence[float]:
        """The amounts of a waiting call whose turn has come."""
        amounts = self.amounts()
        self.note_offered()
        return amounts

    def note_offered(self) -> None:
        """The last `amounts` are about to be granted, or have been."""
        if self.fit:
            self.fit.offered(id(self), self.estimate, self.ceiling)

    def note_ended(self) -> None:
        if self.fit:
            self.fit.ended(id(self))

    def warn_if_unbounded(self) -> None:
        if self.fit or not self.ceiling:
            return
        name, most = self._origin.provider.name, self._origin.most_tokens
        at_once = f" and at most {figure(most // self.ceiling)} such calls run at once"
        self._origin.history.warn_once(
            "A call to %s sets no max_tokens, so it reserves %s tokens%s. Set max_tokens%s.",
            name,
            figure(self.ceiling),
            at_once if most < inf else "",
            ", or use fit_max_tokens=True" if name == "userbot" else "",
        )

    def _least(self) -> int:
        """The prompt's size at the most optimistic."""
        prompt = self.prompt
        assert prompt and self._rules
        known = self._origin.history.calibrations.get((self.model, prompt.script))
        if known and not self._rules.tokenizer:
            return ceil(min(0.8 * known.slope * prompt.guess, 1.5 * prompt.least))
        return ceil(prompt.least)

    def check(self) -> None:
        """Raise `NeverFits` only if the call is too large even on an optimistic estimate."""
        if not self.prompt or not self._rules:
            return
        ceiling = self.ceiling * self.choices
        if self.estimate + ceiling <= self._most:
            return
        prompt = self._least()
        needed = self._rules.reserve(prompt, ceiling).get("tokens", 0)
        if needed > self._most:
            raise self._never_fits(needed, prompt, ceiling)

    def _never_fits(self, needed: float, prompt: int, ceiling: int) -> NeverFits:
        assert self._rules
        provider, most = self._origin.provider, self._most
        per = min(
            (limit for limit in provider.limits if limit.unit == "tokens"),
            key=lambda limit: limit.limit,
        ).per
        parts = f"{prompt:,} prompt {'+' if needed == prompt + ceiling else 'or'} {ceiling:,}"
        parts += " default max_tokens" if self.unbounded else " max_tokens"
        room = int((most - prompt if needed == prompt + ceiling else most) // self.choices)
        shorten = prompt >= most or room < 1 or self.fit
        return NeverFits(
            f"needs {figure(needed)} tokens {f'({parts}) ' if ceiling else ''}but {provider.name} "
            f"allows {describe(most, 'tokens', per).replace(' tokens', '')}. "
            + ("Shorten the prompt." if shorten else f"Set max_tokens to {room:,} or less."),
            unit="tokens",
            needed=needed,
            limit=most,
        )

    def narrow(self, error: NeverFits) -> bool:
        """Take in a token limit that only the store knew. True if the call may still fit."""
        if not self.prompt or error.unit != "tokens" or error.limit >= self._most:
            return False
        self._most = error.limit
        return True

    def quote(self) -> Quote:
        amounts = self._units.by_name(self.amounts())
        self.check()
        return Quote(
            self.model, amounts, self.estimate, self.ceiling * self.choices, self.unbounded
        )

    def final(self, reserved: Sequence[float], usage: Usage, certain: bool) -> Sequence[float]:
        """Learn from a reply's usage, and give what the call is charged."""
        rules, prompt, history = self._rules, self.prompt, self._origin.history
        assert rules
        if prompt and prompt.guess and usage.prompt and not prompt.attachments:
            kind = self.model, prompt.script
            known = history.calibrations.get(kind) or history.calibrations.add(kind, Calibration())
            known.learn(prompt.guess, usage.prompt)
        used = self._units.overlay(reserved, rules.settle(usage, self.model))
        return used if certain and rules.refund else list(map(max, used, reserved))

    def refused(self, reserved: Sequence[float]) -> Sequence[float]:
        """What a call that drew a 429 is charged."""
        if not self._origin.provider.refusals_count:
            return [0] * len(reserved)
        if self._rules and self._rules.refund:
            return self._units.overlay(reserved, self._rules.reserve(0, 0))
        return reserved

    def was_cut(self, body: bytes) -> bool:
        """Learn from a fitted call's answer. True if our own ceiling cut it."""
        assert self.fit and self._rules
        reader = UsageReader()
        reader.feed(body)
        usage, _ = reader.result(True)
        length = ceil(usage.completion / self.choices) if usage and usage.completion else None
        if self.ceiling >= self._rules.ceiling or not _CUT.search(body):
            if length is not None:
                self.fit.answered(self.estimate, length)
            return False
        tokens = usage.total if usage else self.estimate + self.ceiling * self.choices
        if (self.ceiling + 1) * self.choices + self.estimate > self._most:
            ceiling = self._rules.ceiling * self.choices
            raise self._never_fits(self.estimate + ceiling, self.estimate, ceiling)
        self.fit.cut(id(self), tokens, self.ceiling)
        self._origin.history.repeats += 1
        self._origin.history.repeated_tokens += tokens
        return True
