"""A meter that keeps its entries in SQLite, for the length of one transaction."""

from __future__ import annotations

import json
import secrets
import sqlite3
from math import inf
from typing import Any

from .._core.bucket import Bucket
from .._core.meter import EPSILON, Learned, Meter, MeterState
from .._core.quota import Denied, Quota
from ._base import Entry, Take
from ._layout import (
    BUCKET_FIELDS,
    LEARNED_FIELDS,
    METER_FIELDS,
    VERSION_1_SHARE,
    from_stored,
    meter_id,
    to_stored,
)

CLAIM_AFTER = 0.2  # seconds for which a call is denied before room is kept for it
FARTHEST = 512  # entries that are looked through to tell a wait
_NO_CLAIM = "", 0, 0, 0
_EXPIRED = "INDEXED BY aiosluice_expiry WHERE meter = ? AND expires <= ?"


class SQLiteMeter(Meter):
    """Making one writes nothing."""

    def __init__(self, db: sqlite3.Connection, name: str, now: float) -> None:
        self._db, self._name, self._id = db, name, meter_id(name)
        super().__init__(self._id.per)
        self.limit, self.expires = inf, now
        # Room that later calls must leave for a waiting one: its id, amount, rank and expiry. Each
        # denial renews it, so it lapses if its call has gone or is held back in its own process.
        self.claim: Any = _NO_CLAIM
        for (text,) in db.execute("SELECT state FROM aiosluice_meters WHERE name = ?", (name,)):
            saved = from_stored(json.loads(text), METER_FIELDS)
            if learned := saved["learned"]:
                saved["learned"] = Learned(**from_stored(learned, LEARNED_FIELDS))
                if (share := learned.get(VERSION_1_SHARE, 1)) < 1:
                    saved["learned"].allowed = share * saved["limit"]
            if bucket := saved.get("bucket"):
                saved["bucket"] = Bucket(**from_stored(bucket, BUCKET_FIELDS))
            for field, value in saved.items():
                setattr(self, field, value)
        sums = "SELECT total(amount), pinned, open FROM aiosluice_entries"
        expired = db.execute(f"{sums} {_EXPIRED} GROUP BY pinned, open", (name, now)).fetchall()
        for amount, pinned, open in expired:
            self._count(-amount, pinned, open)
        self._has_expired = bool(expired)
        self.forget_if_old(now)

    def delete_expired(self, now: float) -> None:
        if self._has_expired:
            self._db.execute(f"DELETE FROM aiosluice_entries {_EXPIRED}", (self._name, now))

    def save(self) -> None:
        saved = to_stored(self, METER_FIELDS)
        saved[METER_FIELDS["learned"]] = self.learned and to_stored(self.learned, LEARNED_FIELDS)
        saved[METER_FIELDS["bucket"]] = self.bucket and to_stored(self.bucket, BUCKET_FIELDS)
        expires = max(self.expires, self.claim[3], self.needed_until())
        row = self._name, json.dumps(saved), expires
        self._db.execute("REPLACE INTO aiosluice_meters VALUES (?, ?, ?)", row)

    def _count(self, amount: float, pinned: bool, open: bool) -> None:
        sums = self.used + amount, self.pinned + amount * pinned, self.open + amount * open
        self.used, self.pinned, self.open = (total if total > EPSILON else 0 for total in sums)

    def put(self, entry: Entry, now: float) -> None:
        id, amount, ttl, pinned, open, note, since = entry
        this_entry = "FROM aiosluice_entries WHERE meter = ? AND id = ?"
        query = f"SELECT amount, pinned, open, expires {this_entry}"
        if old := self._db.execute(query, (self._name, id)).fetchone():
            self._count(-old[0], old[1], old[2])
            amount, pinned, open = min(amount, old[0]), pinned and old[1], open and old[2]
        elif ttl is None:
            return
        expires = old[3] if ttl is None else min(since or now, now) + ttl
        if expires <= now:
            self._db.execute(f"DELETE {this_entry}", (self._name, id))
            return
        self._count(amount, pinned, open)
        self.expires = max(self.expires, expires)
        row = self._name, id, amount, pinned, open, note, expires
        self._db.execute("REPLACE INTO aiosluice_entries VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def keep(self, amount: float, seconds: float, now: float) -> None:
        self.put(Entry(secrets.token_urlsafe(9), amount, seconds), now)

    def time_to_free(self, amount: float, now: float) -> float:
        window = self.per or (self.learned and self.learned.window)
        if not window:
            return inf
        query = "SELECT amount, pinned, expires FROM aiosluice_entries WHERE meter = ?"
        entries = self._db.execute(f"{query} ORDER BY expires LIMIT {FARTHEST}", (self._name,))
        for seen, (freed, pinned, expires) in enumerate(entries, 1):
            amount -= 0 if pinned else freed
            if amount <= EPSILON or seen == FARTHEST:
                return float(min(expires - now, window) if pinned else expires - now)
        return window

    def check_take(self, take: Take, quota: Quota, now: float) -> Denied | None:
        """The call that has been blocked longest, in any process, has room kept for it."""
        reservation = take.reservation
        amount, headroom = reservation.reserved[quota.index], reservation.headroom
        owner, claimed, rank, until = self.claim
        own_rank = now - take.waited + (0 if headroom is None else 1e9)
        outranked = now < until and owner != take.id and rank < own_rank
        denied = self.check(quota, amount, headroom, now, claimed if outranked else 0)
        turn = self.check_turn(quota, amount, headroom, now) if quota.burst else None
        if turn and turn.wait > take.lead:
            denied = denied or turn
        blocked = denied and denied.cause != "never" and take.waited >= CLAIM_AFTER
        if (blocked or quota in take.claims) and not outranked:
            self.claim = take.id, amount, own_rank, now + take.claim_for
        self.limit = self.limit_for(quota)
        return denied

    def end_claim(self, take: Take) -> None:
        if self.claim[0] == take.id:
            self.claim = _NO_CLAIM

    def summary(self, now: float) -> MeterState:
        state = self.state(self._id, now)
        state.limit = self.limit
        return state

    def notes(self) -> dict[str, tuple[float, str]]:
        query = "SELECT id, amount, note FROM aiosluice_entries WHERE meter = ? AND note != ''"
        noted = self._db.execute(query, (self._name,)) if self.per is None else ()
        return {id: (amount, note) for id, amount, note in noted}
