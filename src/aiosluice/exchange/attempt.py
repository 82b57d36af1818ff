"""One send: a permit that follows its request to the server and back."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from ..limiter import Permit
from ..providers import Reading
from ..providers.usage import UsageReader
from ..stores.memory import clock
from ..stores.protocol import Change, Hear, Need, Nudge, Scope
from .gate import Gate
from .price import Price

UNKNOWN_RESET = 60.0  # assumed where a server says what remains, but not until when


class Attempt(Permit):
    """Its windows begin when the server has surely seen it; its slots end with the reply's body."""

    __slots__ = ("_gate", "_heard", "_price", "_stamped", "reader", "sends")

    def __init__(
        self, gate: Gate, price: Price, scope: Scope, max_wait: float | None, headroom: float | None
    ) -> None:
        super().__init__(gate.budget, price.amounts(), scope, max_wait, headroom)
        self._gate, self._price = gate, price
        self._stamped = self._heard = False
        self.sends = 0
        self.reader: UsageReader | None = None

    def reprice(self) -> None:
        self.taken = self.amounts = self._price.amounts()
        self._price.offered()

    @property
    def allowance(self) -> Need:
        return self.route.needs[-1]

    def leaving(self) -> None:
        """The HTTP client is about to send. Any send after the first is its own doing."""
        self.sends += 1
        if self.sends > 1:
            self.charge(self.taken)

    def written(self) -> None:
        """The request's last byte has left. A generation's reply comes too late to wait for."""
        rules = self._gate.provider.tokens
        if self._price.generates and rules and not rules.restamp:
            with self.line.lock:
                self._stamp(margin=True)

    def _stamp(self, *, margin: bool) -> None:
        if not self._stamped:
            self._stamped = True
            self.line.ledger.stamp(self, clock(), margin)

    def news(
        self, readings: Sequence[Reading], status: int, retry_in: float | None
    ) -> list[tuple[Need, Change]]:
        """What a reply changes. A reading tightens the window that it describes, if we have it."""
        heard: dict[Need, Change] = {}
        for reading in readings:
            window = reading.window or self._gate.provider.window
            unit = self.budget.units.get(reading.unit)
            need = next((n for n in self.route.rates if n.unit == unit and n.per == window), None)
            if need := need or (self.allowance if reading.unit == "requests" else None):
                resets = (retry_in, reading.reset, window, UNKNOWN_RESET)
                reset = next(seconds for seconds in resets if seconds is not None)
                heard[need] = Hear(self.mark, reading.remaining, reset, reading.limit or 0)
        if self.mark and retry_in is None:  # calls were being held back: how did this one do?
            more = inf if 0 < status < 400 else float(0 < status < 500)
            for need in self.route.needs:
                if not need.per and self.taken[need.unit]:
                    heard.setdefault(need, Nudge(self.mark, more))
        return list(heard.items())

    def heard(self, changes: Sequence[tuple[Need, Change]], *, replied: bool = True) -> None:
        """The reply's headers came, or never will. Nobody is woken until all of it is applied."""
        line, now, rules = self.line, clock(), self._gate.provider.tokens
        with line.lock:
            if not (rules and rules.restamp):
                self._stamp(margin=not replied)
            if not self._heard:
                self._heard, self.holding = True, self.holding[:-1]
                line.ledger.release(self, (self.allowance,))
            for need, change in changes:
                line.ledger.apply(need, change, now)
            if line.queues:
                line.freed(self.route.needs if changes else (self.allowance,), now)

    def read_usage(self) -> None:
        if self._gate.provider.tokens and (self._price.prompt or any(self.taken[1:])):
            self.reader = UsageReader()

    def finish(self, complete: bool = False, charged: Sequence[float] | None = None) -> None:
        """The reply's body has ended, or was cut. Without usage the reservation stands."""
        if not self._heard:
            self.heard(self.news((), 0, None), replied=False)
        if reader := self.reader:
            self.reader = None
            usage, certain = reader.result(complete)
            if usage:
                charged = self._price.final(self.amounts, usage, certain)
                self.budget.emit("settled", self.scope[1], charged)
            elif complete and self._price.streams:
                self._gate.lore.warn_once(
                    "A stream from %s ended without usage, so its whole reservation stands. "
                    'Ask for it with "stream_options": {"include_usage": true}.',
                    self._gate.provider.name,
                )
        if charged is not None:
            self.count_as(charged)
        if not self._stamped:
            with self.line.lock:
                self._stamp(margin=False)
        self.close()

    def abandon(self) -> None:
        self._heard = True
        self.finish(charged=[0] * len(self.taken))
