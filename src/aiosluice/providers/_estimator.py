"""Learning how many tokens a prompt has from the usage that replies report.

A report is taken to be `ids + rate * guess + added * parts`. The rate is what the text explains.
`added` is what it does not: the cost of each attachment, or with no attachments, whatever the
server adds to a call. A Kalman filter tracks the two and how uncertain they are, and an estimate is
their prediction plus a margin for that uncertainty.
"""

from __future__ import annotations

from math import sqrt

from ._prompts import Prompt

MARGIN = 2.5  # standard deviations
RATE, RATE_ERROR = 0.5, 0.4  # the prior: text most likely has half the tokens of its guess
FRAMING = 8  # tokens that a chat template may add to any call
# Noise is the variance of single prompts around the prediction, in shares of the prediction.
FIRST_NOISE, LEAST_NOISE, MOST_NOISE = 0.12**2, 0.02**2, 0.6**2
DRIFT = 0.02  # the share of that variance by which the truth may move between two reports
DOUBT = 0.25  # the share of a surprising miss's square that is added to each variance
SETTLED = 32  # reports after which a filter takes in only every fourth of those that fit it


class Estimator:
    """For the calls to one model that have the same fields and media. Each kind has a filter."""

    __slots__ = ("_attachment", "_counted", "_filters", "_latest", "_unexplained")

    def __init__(self, attachment: float = 0, counted: bool = False) -> None:
        """`attachment` is the prior cost of one. `counted` says that guesses are a tokenizer's."""
        self._attachment, self._counted = attachment, counted
        self._filters: dict[int, _Filter] = {}
        self._latest: _Filter | None = None  # tells a new kind of text what is added
        self._unexplained = 0.0  # a surplus that has been reported only once

    def estimate(self, prompt: Prompt) -> float:
        """The tokens to reserve, which few prompts exceed."""
        parts = prompt.attachments or 1
        if known := self._filters.get(prompt.kind):
            return prompt.ids + known.bound(prompt.guess, parts)
        added = self._latest.bound(0, parts) if self._latest else self._attachment * parts
        return prompt.ids + prompt.guess + added

    def likely(self, prompt: Prompt) -> float:
        """The tokens of the text and the ids, with no margin and nothing added."""
        known = self._filters.get(prompt.kind) or self._latest or self._new_filter()
        return prompt.ids + known.rate * prompt.guess

    def least(self, prompt: Prompt) -> float:
        """The tokens of the text and the ids, at the most optimistic."""
        known = self._filters.get(prompt.kind)
        if not known or self._counted:
            return prompt.ids + prompt.least
        rate = max(0, 0.8 * known.rate - MARGIN * sqrt(known.rate_variance))
        return prompt.ids + min(rate * prompt.guess, 1.5 * prompt.least)

    def learn(self, prompt: Prompt, reported: float) -> None:
        reported -= prompt.ids
        known, parts = self._filters.get(prompt.kind), prompt.attachments or 1
        if known and not self._unexplained and known.can_skip(prompt.guess, parts, reported):
            return
        if reported <= prompt.least / 4 or not (prompt.guess or prompt.attachments):
            return  # No text is that cheap, or there is nothing to learn about.
        known = known or self._new_filter()
        usual = 4 * (self._attachment + FRAMING)
        surplus = (reported - prompt.most) / parts
        if surplus > usual + 2 * known.added:
            # The text cannot explain this. It is believed only when it happens again, and then
            # only as far as both reports agree.
            earlier, self._unexplained = self._unexplained, surplus
            if not earlier:
                return
            known.restart_added(prompt.guess, parts, reported - max(0, surplus - earlier) * parts)
        elif known.added > usual and reported < known.added * parts / 2:
            self._unexplained = 0
            known.restart_added(prompt.guess, parts, reported)  # The server has stopped adding it.
        else:
            # A report from a long prompt may hide the surplus, and so does not refute it.
            if reported < self._unexplained * parts or known.added > usual:
                self._unexplained = 0
            known.update(prompt.guess, parts, reported)
        self._latest = self._filters[prompt.kind] = known

    def _new_filter(self) -> _Filter:
        added = self._latest.added if self._latest else self._attachment
        if self._counted and not self._attachment:
            return _Filter(1, RATE_ERROR / 8, added, 4 * LEAST_NOISE)
        return _Filter(1 if self._counted else RATE, RATE_ERROR, added, FIRST_NOISE)


class _Filter:
    """A Kalman filter over `rate` and `added`, which also learns how noisy its reports are."""

    __slots__ = ("added", "added_variance", "covariance", "noise", "rate", "rate_variance", "seen")

    def __init__(self, rate: float, rate_error: float, added: float, noise: float) -> None:
        self.rate, self.rate_variance = rate, rate_error**2
        self.added, self.added_variance = added, (added + FRAMING) ** 2
        self.covariance = 0.0
        self.noise = noise
        self.seen = 1

    def bound(self, guess: float, parts: int) -> float:
        expected = self.rate * guess + self.added * parts
        variance = (
            guess * (guess * self.rate_variance + 2 * parts * self.covariance)
            + parts * parts * self.added_variance
            + self.noise * expected * expected
        )
        return expected + MARGIN * sqrt(abs(variance))

    def can_skip(self, guess: float, parts: int, reported: float) -> bool:
        """Count a report, and say whether it would teach too little to be worth the time."""
        self.seen += 1
        if self.seen < SETTLED or not self.seen % 4:
            return False
        expected = self.rate * guess + self.added * parts
        miss = reported - expected
        return miss * miss < MARGIN * MARGIN * self.noise * expected * expected

    def restart_added(self, guess: float, parts: int, reported: float) -> None:
        """Set `added` from this report alone, and leave the rate as it is."""
        guess, reported = guess / parts, reported / parts
        self.added = max(0, reported - self.rate * guess)
        self.covariance = -guess * self.rate_variance
        self.added_variance = -guess * self.covariance + self.noise * reported * reported + 1

    def update(self, guess: float, parts: int, reported: float) -> None:
        rate, added, noise = self.rate, self.added, self.noise
        expected = rate * guess + added * parts
        miss = reported - expected
        # How the prediction varies with each of the two figures, and how much it varies in all.
        with_rate = guess * self.rate_variance + parts * self.covariance
        with_added = guess * self.covariance + parts * self.added_variance
        size = expected if miss < 0 else reported
        variance = guess * with_rate + parts * with_added + noise * size * size + 1
        surprise = miss * miss / variance
        if surprise > MARGIN * MARGIN:
            # One of the two figures is further out than it seemed it could be, so doubt both.
            doubt = DOUBT * miss * miss
            self.added_variance += doubt / (parts * parts)
            self.rate_variance += min(RATE_ERROR**2, doubt / (guess * guess + 1))
        rate_gain, added_gain = with_rate / variance, with_added / variance

        rate += rate_gain * miss
        added += added_gain * miss
        self.rate = rate = rate if rate > 0.01 else 0.01
        self.added = added = added if added > 0 else 0
        self.rate_variance += DRIFT * noise * rate * rate - rate_gain * with_rate
        self.added_variance += DRIFT * noise * added * added - added_gain * with_added
        self.covariance -= rate_gain * with_added

        # Misses larger than the variance predicts raise the noise, and smaller ones lower it.
        weight = 1 / (self.seen + 3) if self.seen < 17 else 1 / 20
        noise *= 1 + weight * ((surprise if surprise < 25 else 25) - 1)
        self.noise = LEAST_NOISE if noise < LEAST_NOISE else min(noise, MOST_NOISE)
