"""The texts that are wanted, who wants each, and the groups in which they leave."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from math import inf
from typing import Any

from .order import Order
from .vectors import Vector


class Unwanted(Exception):
    """All the callers of a group have gone."""


class Backlog:
    """A text is in `wanted` from its first caller's arrival until it has a result.

    In that time it is looked up in the cache, then `queued`, then in a sealed group. If its callers
    all go, it is dropped from the queue at once, and from a group before its next attempt.
    """

    def __init__(self) -> None:
        self.wanted: dict[str, dict[Order, None]] = {}
        self.queued: OrderedDict[str, None] = OrderedDict()
        self.tokens: dict[str, float] = {}  # what callers said to reserve for each text
        self._timed: deque[Order] = deque()  # those with a deadline, soonest first

    def add(self, order: Order, tokens: float | None) -> list[str]:
        """Gives the texts that nobody wanted before. `tokens` are shared out by length."""
        new = [text for text in order.results if text not in self.wanted]
        for text in order.results:
            self.wanted.setdefault(text, {})[order] = None
        if tokens is not None:
            rate = tokens / sum(len(text) + 1 for text in order.results)
            self.tokens.update((text, rate * (len(text) + 1)) for text in new)
        if order.deadline < inf:
            self._drop_ended()
            self._timed.append(order)
        return new

    def withdraw(self, order: Order, texts: Iterable[str]) -> None:
        for text in texts:
            if (orders := self.wanted.get(text)) is not None:
                orders.pop(order, None)
                if not orders and text in self.queued:
                    self._forget(text)

    def still_wanted(self, texts: Iterable[str]) -> list[str]:
        """Those that have a caller. The others are dropped."""
        kept = []
        for text in texts:
            if self.wanted.get(text):
                kept.append(text)
            else:
                self._forget(text)
        return kept

    def deliver(self, text: str, vector: Vector) -> None:
        for number, order in enumerate(self._forget(text)):
            order.give(text, vector.copy() if number else vector)

    def fail(self, texts: Iterable[str], error: Exception) -> None:
        for text in list(texts):
            for order in self._forget(text):
                order.give(text, error)

    def first_deadline(self) -> float:
        """The soonest of the callers who may have a text in the queue."""
        for order in self._timed:
            if any(self._is_queued(text, order) for text in reversed(order.results)):
                return order.deadline
        return inf

    def expire(self, deadline: float, error: Exception) -> None:
        """Fail the queued texts of the callers who cannot wait beyond `deadline`."""
        if deadline == inf:
            self.fail(self.queued, error)
        for order in self._timed:
            if order.deadline > deadline:
                break
            texts = [text for text in order.results if self._is_queued(text, order)]
            self.withdraw(order, texts)
            for text in texts:
                order.give(text, error)
        self._drop_ended()

    def _drop_ended(self) -> None:
        while self._timed and self._timed[0].done.done():
            self._timed.popleft()

    def _is_queued(self, text: str, order: Order) -> bool:
        return text in self.queued and order in self.wanted[text]

    def _forget(self, text: str) -> Iterable[Order]:
        self.queued.pop(text, None)
        self.tokens.pop(text, None)
        return self.wanted.pop(text, ())


class TextGroup:
    """One request's texts: the front of the queue until it is sealed, and then its own."""

    def __init__(
        self,
        backlog: Backlog,
        fields: dict[str, Any],
        most: int = 0,
        on_seal: Callable[[], object] = lambda: None,
    ) -> None:
        self._backlog, self._fields, self._most, self._on_seal = backlog, fields, most, on_seal
        self.texts: Sequence[str] = ()
        self.priced: Sequence[str] = ()  # those of the last body that was made
        self.is_sealed = False

    def candidates(self) -> Sequence[str]:
        return self.texts if self.is_sealed else list(islice(self._backlog.queued, self._most))

    def document(self, texts: Sequence[str]) -> dict[str, Any]:
        self.priced = texts
        return {**self._fields, "input": list(texts)}

    def tokens(self, texts: Sequence[str]) -> float | None:
        given = self._backlog.tokens
        return round(sum(given.get(text, 0) for text in texts), 6) if given else None

    def seal(self, texts: Sequence[str]) -> Sequence[str]:
        queued = self._backlog.queued
        if self.is_sealed:
            self.texts = self._backlog.still_wanted(texts)
        else:
            self.texts, self.is_sealed = [text for text in texts if text in queued], True
            for text in self.texts:
                del queued[text]
            self._on_seal()
        if not self.texts:
            raise Unwanted
        return self.texts

    def part(self, texts: Sequence[str]) -> TextGroup:
        """A sealed group of some of its texts."""
        part = TextGroup(self._backlog, self._fields)
        part.texts, part.is_sealed = self._backlog.still_wanted(texts), True
        return part
