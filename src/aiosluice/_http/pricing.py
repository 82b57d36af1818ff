"""What one call reserves, and what it is charged once its usage is known."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

from .._core.errors import NeverFits
from .._core.runtime import clock
from ..providers import Endpoint, Request, Tokens, Usage
from ..providers._caching import Prefixes
from ..providers._endpoints import CEILINGS, ceiling_of, whole_number
from ..providers._estimator import Estimator
from ..providers._fitting import Fit
from ..providers._prompts import Prompt, measure
from ..providers._usage import UsageReader
from . import advice
from .origin import Origin

_NO_TOKENS = Endpoint("request")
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
        self._origin, self._units, self._most = origin, origin.limiter.units, origin.most_tokens
        self._rules = origin.provider.tokens
        self._price(request, model, tokens, cost)

    def _price(
        self,
        request: Request,
        model: str | None,
        tokens: float | None,
        cost: Mapping[str, float] | None,
    ) -> None:
        origin, units, rules = self._origin, self._units, self._rules
        provider, self.model = origin.provider, model
        self.prompt: Prompt | None = None  # None if the call's tokens are not ours to estimate
        self.fit: Fit | None = None
        self._prefixes: Prefixes | None = None  # set if the call asks for its prompt to be cached
        self.generates = self.unbounded = self.streams = False
        self.estimate = self.ceiling = 0  # as last priced; the ceiling is that of one choice
        self.choices = 1
        if request.size and request.size > provider.max_body:
            raise advice.body_too_large(provider, request.size)
        endpoint = origin.endpoint(request.method, request.url.path) if rules else _NO_TOKENS
        self._endpoint, base = endpoint, origin.default_amounts
        if endpoint.spends == "nothing":
            # It has no model, so that its reply's headers and 429s are not taken for a model's.
            base, self.model = [0.0] * len(base), None
        if provider.cost and (declared := provider.cost(request)):
            base = units.given(base, None, None, declared)
        if tokens is not None or cost:
            base = units.given(base, None, tokens, cost)
        if not units.all_have_defaults:
            units.require_all(base)
        self._base = base
        self._body: dict[str, Any] = request.body if isinstance(request.body, dict) else {}
        if rules and endpoint.spends != "nothing":
            self._read(rules, request, tokens is None and not (cost and "tokens" in cost))
        self.metered = bool(self.prompt or (rules and any(base[1:])))  # its usage is wanted

    def _read(self, rules: Tokens, request: Request, estimate: bool) -> None:
        body, endpoint = self._body, self._endpoint
        if self.model is None:
            model = endpoint.model or body.get("model")
            self.model = model if isinstance(model, str) else None
        if endpoint.spends == "request":
            return
        self.generates = endpoint.spends == "answer" or (
            endpoint.spends == "unknown"
            and (
                "messages" in body or ceiling_of(body, CEILINGS + rules.ceiling_fields) is not None
            )
        )
        self.streams = endpoint.streams or bool(body.get("stream"))
        if not estimate or not (body or self.generates):
            return
        if body or not request.size:
            self.prompt = measure(body, rules.tokenizer)
        else:  # a file or a form, which we do not read
            self.prompt = Prompt(request.size / 2, 0, request.size)
        self._estimator = self._estimator_for(self.prompt)
        if rules.cache and (blocks := rules.cache(body, self.model)):
            self._prefixes = Prefixes(blocks, self.model, self._origin.history.cached_prefixes)
            self._tails = {0: self.prompt}
        if self.generates:
            self._read_ceiling(rules)

    def _read_ceiling(self, rules: Tokens) -> None:
        body = self._body
        if "n" in body or "best_of" in body:
            self.choices = max(whole_number(body.get(name)) or 1 for name in ("n", "best_of"))
        ceiling = ceiling_of(body, rules.ceiling_fields)
        if ceiling is not None:
            self.ceiling = ceiling
            return
        # A spelling that the server may not read can raise the default, but cannot lower it.
        other = ceiling_of(body, CEILINGS)
        self.unbounded, self.ceiling = True, max(rules.ceiling, other or 0)
        if rules.fit and other is None and self._can_fit():
            fits = self._origin.history.fits
            self.fit = fits.get(self.model) or fits.add(self.model, Fit())

    def _can_fit(self) -> bool:
        return not self.streams and "messages" in self._body

    def _estimator_for(self, prompt: Prompt) -> Estimator:
        estimators, key = self._origin.history.estimators, (self.model, prompt.fields, prompt.media)
        if known := estimators.get(key):
            return known
        assert self._rules
        attachment = self._rules.attachment if prompt.attachments else 0
        return estimators.add(key, Estimator(attachment, counted=bool(self._rules.tokenizer)))

    def _tail(self, cached: int) -> Prompt:
        """What is left of the prompt when this many of its blocks are read from the cache."""
        assert self._prefixes and self._rules and self.prompt
        if cached not in self._tails:
            tail = measure({"content": self._prefixes.after(cached)}, self._rules.tokenizer)
            tail.fields = self.prompt.fields
            self._tails[cached] = tail
        return self._tails[cached]

    def amounts(self) -> Sequence[float]:
        prompt, rules = self.prompt, self._rules
        if not prompt or not rules:
            return self._base
        estimator = self._estimator
        if self._prefixes:
            prompt = self._tail(self._prefixes.cached(clock()))
            estimator = self._estimator_for(prompt)
        self.estimate = ceil(estimator.estimate(prompt))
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
        rules, origin = self._rules, self._origin
        if rules and rules.ceiling and not self.fit:
            field, most = rules.ceiling_field(self._endpoint), origin.most_tokens
            text = advice.no_ceiling(origin.provider, field, self._body, most, self._can_fit())
            origin.history.warn_once(text)

    def warn_of_no_usage(self) -> None:
        text = advice.no_usage(self._origin.provider, self._endpoint, self._body)
        self._origin.history.warn_once(text)

    def _unavoidable(self) -> Prompt:
        """The part of the prompt that is charged even if the server has cached all that it may."""
        assert self.prompt
        return self._tail(self._prefixes.cacheable) if self._prefixes else self.prompt

    def _least(self) -> int:
        return ceil(self._estimator.least(self._unavoidable()))

    def _exceeds_limit(self, prompt: int, ceiling: int) -> bool:
        assert self._rules
        return self._rules.reserve(prompt, ceiling).get("tokens", 0) > self._most

    def check(self) -> None:
        """Raise `NeverFits` only if the call is too large even on an optimistic estimate."""
        ceiling = self.ceiling * self.choices
        if not self.prompt or self.estimate + ceiling <= self._most:
            return
        if self._exceeds_limit(prompt := self._least(), ceiling):
            raise self._never_fits(prompt, ceiling)

    def explains_refusal(self) -> bool:
        """Whether the call is probably larger than the whole limit, so that waiting cannot help."""
        if not self.prompt:
            return False
        prompt = min(self.estimate, ceil(self._estimator.likely(self._unavoidable())))
        return self._exceeds_limit(prompt, 0 if self.fit else self.ceiling * self.choices)

    def _never_fits(self, prompt: int, ceiling: int) -> NeverFits:
        rules = self._rules
        assert rules
        given = (f for f in rules.ceiling_fields if ceiling_of(self._body, [f]) == self.ceiling)
        return advice.too_many_tokens(
            self._origin.provider,
            self._origin.own_limits,
            self._most,
            prompt=prompt,
            ceiling=ceiling,
            choices=self.choices,
            field=next(given, rules.ceiling_field(self._endpoint)),
            by_default=self.unbounded,
            fitted=bool(self.fit),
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

    def usage_reader(self) -> UsageReader:
        assert self._rules
        return UsageReader(self._rules.usage_fields, self._rules.translate_usage)

    def final(self, reserved: Sequence[float], usage: Usage, certain: bool) -> Sequence[float]:
        """Learn from a reply's usage, and give what the call is charged."""
        rules = self._rules
        assert rules
        # A server cannot have admitted more than the whole limit, so such a report teaches nothing.
        if self.prompt and usage.prompt - usage.cached <= self._most:
            self._estimator.learn(self.prompt, usage.prompt)
        if self._prefixes:
            self._prefixes.note_reply(bool(usage.cached or usage.cache_written))
        used = self._units.overlay(reserved, rules.settle(usage, self.model))
        return used if certain and rules.refund else list(map(max, used, reserved))

    def refused(self, reserved: Sequence[float]) -> Sequence[float]:
        """What a call that drew a 429 is charged."""
        if self._origin.provider.refusals_count is False:
            return [0] * len(reserved)
        if self._rules and self._rules.refund:
            return self._units.overlay(reserved, self._rules.reserve(0, 0))
        return reserved

    def was_cut(self, body: bytes) -> bool:
        """Learn from a fitted call's answer. True if our own ceiling cut it."""
        assert self.fit and self._rules
        reader = self.usage_reader()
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
            raise self._never_fits(self.estimate, ceiling)
        self.fit.cut(id(self), tokens, self.ceiling)
        self._origin.history.repeats += 1
        self._origin.history.repeated_tokens += tokens
        return True
