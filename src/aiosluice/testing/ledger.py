"""The simulators' accounting: what one budget has spent lately. No I/O and no clock."""

from collections import deque
from dataclasses import dataclass


@dataclass(slots=True)
class Entry:
    ends: float
    requests: int
    tokens: int
    counted: bool = True


class Ledger:
    """Spending over the last `per` seconds. Every operation is O(1) amortised.

    An entry lasts `per` seconds from its booking. If `fixed`, the first entry opens a period
    and the others end with it.
    """

    def __init__(self, per: float, *, fixed: bool = False) -> None:
        self._per = per
        self._fixed = fixed
        self._entries: deque[Entry] = deque()
        # Invariant: these are the sums over `_entries`.
        self.requests = 0
        self.tokens = 0

    def expire(self, now: float) -> None:
        while self._entries and self._entries[0].ends <= now:
            self._drop()

    def book(self, now: float, requests: int = 1, tokens: int = 0) -> Entry:
        self.expire(now)
        ends = self._entries[0].ends if self._fixed and self._entries else now + self._per
        self._entries.append(entry := Entry(ends, requests, tokens))
        self.requests += requests
        self.tokens += tokens
        return entry

    def correct(self, entry: Entry, tokens: int) -> None:
        if entry.counted:
            self.tokens += tokens - entry.tokens
            entry.tokens = tokens

    def frees_at(self, limit: int) -> float:
        """When a place next comes free under a limit on requests. Something must be booked."""
        # Spending beyond the newest `limit` requests decides nothing, so it can be forgotten.
        while self.requests - self._entries[0].requests >= limit:
            self._drop()
        return self._entries[0].ends

    def _drop(self) -> None:
        entry = self._entries.popleft()
        entry.counted = False
        self.requests -= entry.requests
        self.tokens -= entry.tokens
