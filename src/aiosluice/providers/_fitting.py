"""Choosing `max_tokens` from one model's recent answers."""

from __future__ import annotations

from collections import deque
from math import ceil, inf

RECENT = 256  # answers remembered
FIRST = 4  # calls whose answers must all be in before any is trusted: the short come first
WASTE = 0.015  # the share of tokens that a ceiling may have wasted on those answers
ALARM = 0.035  # above this share of repeated tokens, it may have wasted none
AT_RISK = 1 / 3  # of the limit: the most that flies on a tight ceiling, lest answers have grown
BLIND, ROOMY = 8192, 2048  # ceilings for when we know nothing, and too little
SMALLEST = 32


class Fit:
    """The lowest ceiling that would have wasted little on recent answers, with room to spare.

    Calls are told apart by a number of the caller's choosing.
    """

    def __init__(self) -> None:
        self._answers: deque[tuple[int, int]] = deque(maxlen=RECENT)  # length, prompt
        self._cut_at: dict[int, int] = {}  # of calls that are being asked again
        self._flying: dict[int, float] = {}  # what each call would waste if a tight ceiling cut it
        self._first: set[int] = set()  # those of the first calls that are still out
        self._first_left = FIRST
        self._spent = self._wasted = 0.0  # lately
        self._stale = 0  # how much has happened since `_tight` was chosen
        self._tight = self._longest = 0

    def ceiling(self, call: int, limit: float) -> float:
        """`limit` is that on tokens. Gives infinity for the vendor's default."""
        cuts = self._cut_at
        if cuts.get(call, 0) >= ROOMY:
            return inf
        if not self._answers:
            return inf if self._wasted else BLIND
        if self._stale * 16 > len(self._answers):
            self._tight, self._stale = self._choose(), 0
        tight, roomy = self._tight, max(ROOMY, 2 * self._longest)
        if call in cuts and self._longest > 3 * cuts[call]:
            return 2 * self._longest
        # A few cuts are the tail of the same answers. Many at once suggest that they have grown.
        unexplained = [at for at in cuts.values() if tight <= 2 * at]
        if (
            len(unexplained) > max(2, len(self._flying) / 12)
            or max(unexplained, default=0) >= ROOMY
        ):
            return max(roomy, BLIND, 2 * max(unexplained))
        at_risk = sum(self._flying.values()) - self._flying.get(call, 0)
        cold = self._first or self._first_left
        if call not in cuts and not cold and at_risk <= AT_RISK * limit:
            return tight
        # Answers of another kind may hide behind very short ones, or in a call long overtaken.
        hidden = tight < ROOMY / 8 or (cold and len(self._answers) >= 4 * FIRST)
        return max(roomy, 4 * cuts.get(call, 0), 2 * ROOMY if hidden else 0)

    def _choose(self) -> int:
        answers = sorted(self._answers, reverse=True)
        allowed = 0 if self._wasted > ALARM * self._spent else WASTE * sum(map(sum, answers))
        chosen = self._longest = answers[0][0]
        prompts = 0
        for cut, (length, prompt) in enumerate(answers):
            if prompts + cut * length > allowed:
                break
            chosen, prompts = length, prompts + prompt
        return max(SMALLEST, ceil(chosen * (1.15 + 12 / (len(answers) + 2))))

    def offered(self, call: int, prompt: int, ceiling: int) -> None:
        if self._first_left and call not in self._flying:
            self._first_left -= 1
            self._first.add(call)
        self._flying[call] = prompt + ceiling if ceiling <= self._tight else 0

    def answered(self, prompt: int, length: int) -> None:
        self._answers.append((length, prompt))
        self._spent = self._spent * (1 - 1 / 1024) + prompt + length
        self._wasted *= 1 - 1 / 1024
        self._stale += 1 if length <= self._tight else RECENT

    def cut(self, call: int, tokens: int, ceiling: int) -> None:
        self._flying.pop(call, None)
        self._cut_at[call] = ceiling
        self._wasted += tokens
        self._stale = RECENT

    def ended(self, call: int) -> None:
        self._first.discard(call)
        self._flying.pop(call, None)
        self._cut_at.pop(call, None)
