"""One send: a permit that follows its request to the server and back."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

from ..lanes import GRANTED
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

    __slots__ = ("_gate", "_heard", "_over", "_price", "_stamped", "reader", "sends", "wave")

    def __init__(
        self, gate: Gate, price: Price, scope: Scope, max_wait: float | None, headroom: float | None
    ) -> None:
        Permit.__init__(self, gate.budget, price.amounts(), scope, max_wait, headroom)
        self._gate, self._price = gate, price
        self._stamped = self._heard = self._over = False
        self.sends = self.wave = 0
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
        if self._price.generates and not self._gate.restamps:
            self._stamp(True)

    def _stamp(self, margin: bool) -> None:
        if not self._stamped:
            self._stamped = True
            with self.line.lock:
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
        line = self.line
        with line.lock:
            if not self._stamped and not self._gate.restamps:
                self._stamp(not replied)
            allowance = self.route.needs[-1:]
            if not self._heard:
                self._heard, self.holding = True, self.holding[:-1]
                line.ledger.release(self, allowance)
            for need, change in changes:
                line.ledger.apply(need, change, clock())
            if line.queues:
                line.freed(self.route.needs if changes else allowance, clock())

    def finish(self, complete: bool = False, charged: Sequence[float] | None = None) -> None:
        """The reply's body has ended, or was cut. Without usage the reservation stands."""
        if self._over:
            return
        self._over = True
        if not self._heard:
            self.heard(self.news((), 0, None), replied=False)
        if reader := self.reader:
            self.reader = None
            usage, certain = reader.result(complete)
            if usage:
                charged = self._price.final(self.amounts, usage, certain)
            elif complete and self._price.streams:
                self._gate.lore.warn_once(
                    "A stream from %s ended without usage, so its whole reservation stands. "
                    'Ask for it with "stream_options": {"include_usage": true}.',
                    self._gate.provider.name,
                )
        if charged is not None:
            self.count_as(charged)
        if not self._stamped:
            self._stamp(False)
        self.close()
        if self.budget.hook and self.state == GRANTED:
            self.budget.emit("settled", self.scope[1], self.taken if charged is None else charged)

    def abandon(self) -> None:
        self._heard = True
        self.finish(charged=[0] * len(self.taken))
