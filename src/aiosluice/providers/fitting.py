"""Choosing `max_tokens` from one model's recent answers."""

from __future__ import annotations

from collections import deque
from math import ceil

RECENT = 256  # answers remembered
WASTE = 0.01  # the share of tokens that we plan to pay twice
ALARM = 0.03  # a share of repeated tokens above which no answer on record would be cut
GROWTH = 4  # of the ceiling, when an answer is asked again
SMALLEST = 32


class Fit:
    """The lowest ceiling that would have wasted little on recent answers, with room to spare."""

    def __init__(self) -> None:
        self._answers: deque[tuple[int, int]] = deque(maxlen=RECENT)  # length, prompt
        self._unknown: dict[int, int] = {}  # calls being asked again, and their new ceilings
        self._spent = self._wasted = 0.0
        self._stale = 0
        self._ceiling = 0

    def ceiling(self) -> int | None:
        """None until there is anything to go by."""
        if not self._answers:
            return None
        if self._stale * 16 > len(self._answers):
            self._ceiling, self._stale = self._choose(), 0
        # One cut is the tail of the same answers. Several at once suggest that they have grown.
        if len(self._unknown) > 2:
            return max(self._ceiling, *self._unknown.values())
        return self._ceiling

    def _choose(self) -> int:
        answers = sorted(self._answers, reverse=True)
        wary = self._wasted > ALARM * self._spent
        allowed = 0 if wary else WASTE * sum(map(sum, answers))
        chosen, prompts = answers[0][0], 0
        for cut, (length, prompt) in enumerate(answers):
            if prompts + cut * length > allowed:
                break
            chosen, prompts = length, prompts + prompt
        # The first answers to come are the short ones, so a small sample needs a wide berth.
        return max(SMALLEST, ceil(chosen * ((1.5 if wary else 1.15) + 24 / (len(answers) + 2))))

    def answered(self, prompt: int, length: int) -> None:
        self._answers.append((length, prompt))
        self._spent = self._spent * (1 - 1 / 1024) + prompt + length
        self._wasted *= 1 - 1 / 1024
        self._stale += 1 if length <= self._ceiling else RECENT

    def cut(self, call: int, tokens: int, ceiling: int) -> int:
        """Note an answer cut at our ceiling, and give the ceiling for asking again."""
        self._wasted += tokens
        self._stale = RECENT
        self._unknown[call] = GROWTH * ceiling
        return GROWTH * ceiling

    def ended(self, call: int) -> None:
        self._unknown.pop(call, None)
