"""One owner's job slots as the store records them, where every session and process sees them.

A job's slot is an entry whose note says how to poll it. The entry is emptied when the job ends and
stays for a while, so that no late word brings it back. A second entry exists, briefly and renewed,
while some session follows the job.

Both entries go by the job's *name*: its id as JSON, then whatever the meter's scope leaves unsaid
of its owner. That is "@" and the account, or without an account "#" and the key's digest. Version 1
of the layout had the id alone.
"""

from __future__ import annotations

import json
import secrets
from bisect import bisect
from collections import deque
from collections.abc import Container, Iterator
from math import inf
from typing import NamedTuple

from .._core.limits import UNCAPPED, Scope
from .._core.meter import MeterState, effective_limit
from .._core.recent import Recent
from .._core.runtime import clock
from .._http import Origin
from ..providers import Jobs
from ..stores import _layout as layout
from ..stores._base import Entry
from .caller import Owner
from .schedule import Schedule

ENDED_FOR = 60.0
FOLLOWED_FOR = 15.0
HEADROOM = 0.05  # at least; more while the user makes other calls
AHEAD = 0.4  # the part of a window that polls are planned over
_ACCOUNT, _KEY = "@", "#"  # how qualifiers begin


class JobNote(NamedTuple):
    """What any session needs to poll a job."""

    poll: str  # the URL's template
    kind: str  # the path that submitted it
    since: float  # by the wall clock
    rules: Jobs

    def dump(self) -> str:
        note = self._replace(rules=layout.to_stored(self.rules, layout.JOB_RULE_FIELDS))  # type: ignore[arg-type]
        return json.dumps(layout.to_stored(note, layout.JOB_NOTE_FIELDS))

    @classmethod
    def load(cls, text: str) -> JobNote:
        fields = layout.from_stored(json.loads(text), layout.JOB_NOTE_FIELDS)
        fields["rules"] = Jobs(**layout.from_stored(fields["rules"], layout.JOB_RULE_FIELDS))
        return cls(**fields)


class JobHistory:
    """Shared by every session of one budget in this process."""

    def __init__(self) -> None:
        self.schedules: Recent[str, Schedule] = Recent()  # by the path that submits the jobs
        self.sends: deque[float] = deque(maxlen=2000)  # when submits and polls left


class PollBudget(NamedTuple):
    rate: float  # requests a second that jobs may spend
    per: float  # the window of the tightest request limit
    headroom: float  # the share of that limit which polls leave free


def _qualifier(owner: Owner, counted_apart: Container[str]) -> str:
    if owner.account is not None:
        return "" if "account" in counted_apart else _ACCOUNT + json.dumps(owner.account)
    return "" if "key" in counted_apart else _KEY + layout.key_digest(owner.key or "")


def _split(name: str) -> tuple[str, str]:
    """A job's id and its qualifier."""
    job_id, end = json.JSONDecoder().raw_decode(name)
    return job_id, name[end:]


class JobSlots:
    """What it tells is as of the last `refresh`."""

    def __init__(self, origin: Origin, history: JobHistory, owner: Owner) -> None:
        self._limiter, self._history = origin.limiter, history
        quotas = origin.limiter.quotas(Scope(key=owner.key, account=owner.account, tenant=UNCAPPED))
        slots = [q for q in quotas.declared if q.per is None and q.id.unit == "jobs"]
        if not slots:
            raise ValueError(f"{origin.provider.name} has no job limit: add Slots(n, unit='jobs')")
        self._slots = slots[0]
        self._rates = [
            quota for quota in quotas.declared if quota.per and quota.id.unit == "requests"
        ]
        self._qualifier = _qualifier(owner, dict(self._slots.id.scope))
        self._take_in([MeterState(quota.id) for quota in (self._slots, *self._rates)])

    def name(self, job_id: str) -> str:
        return json.dumps(job_id) + self._qualifier

    def may_share_jobs_with(self, other: JobSlots) -> bool:
        return self._slots.id == other._slots.id and self._may_be_ours(other._qualifier)

    def hold_unknown(self, lapse: float, entry: str | None = None) -> str:
        """Hold a slot for a job whose id is not known. Gives the entry's id."""
        entry = entry or layout.SUBMIT + secrets.token_hex(8)
        self._put(entry, 1, lapse, layout.NOTE_SUBMITTED)
        return entry

    def free_unknown(self, entry: str) -> None:
        self._put(entry, 0, 0, "")

    def hold(self, name: str, note: JobNote) -> None:
        self._put(layout.JOB + name, 1, note.rules.lapse, note.dump())

    def mark_followed(self, name: str, seconds: float = FOLLOWED_FOR) -> None:
        self._put(layout.FOLLOWED + name, 0, seconds, layout.NOTE_FOLLOWED)

    def end(self, name: str, *, by_webhook: bool) -> None:
        note = layout.NOTE_WEBHOOK if by_webhook else layout.NOTE_POLLED
        self._put(layout.JOB + name, 0, ENDED_FOR, note)

    def drop_version_1_entry(self, job_id: str) -> None:
        """The job goes by its owner's name for it from now on."""
        if self._qualifier:
            self._put(layout.JOB + json.dumps(job_id), 0, 0, "")

    def has_ended(self, name: str) -> bool:
        return self._notes.get(layout.JOB + name, (1,))[0] == 0

    def may_have_ended(self, job_id: str) -> bool:
        """Whether a webhook came for this id under any key that may be of the same account."""
        return any(map(self._may_be_ours, self._webhooks.get(job_id, ())))

    def has_webhooks(self) -> bool:
        return bool(self._webhooks)

    def unfollowed(self) -> Iterator[tuple[str, str, JobNote]]:
        """The id, name and note of each job that this owner may be able to poll."""
        for entry, (amount, note) in self._notes.items():
            name = entry.removeprefix(layout.JOB)
            if name != entry and amount and layout.FOLLOWED + name not in self._notes:
                job_id, qualifier = _split(name)
                if self._may_be_ours(qualifier):
                    yield job_id, name, JobNote.load(note)

    async def refresh(self) -> None:
        self._take_in(await self._limiter.read([self._slots, *self._rates]))

    def _may_be_ours(self, qualifier: str) -> bool:
        """Keys that come without an account may all be of the same one."""
        return qualifier in ("", self._qualifier) or qualifier[0] == self._qualifier[:1] == _KEY

    def _put(self, entry: str, amount: float, ttl: float, note: str) -> None:
        self._limiter.put(self._slots, Entry(entry, amount, ttl, note=note))

    def _take_in(self, states: list[MeterState]) -> None:
        slots, *rates = states
        self._notes = slots.notes
        self._webhooks: dict[str, list[str]] = {}  # by job id, the qualifiers that they came with
        for entry, (_, note) in slots.notes.items():
            if note == layout.NOTE_WEBHOOK:
                job_id, qualifier = _split(entry.removeprefix(layout.JOB))
                self._webhooks.setdefault(job_id, []).append(qualifier)
        self.full = slots.used + 1 > min(self._slots.limit, slots.learned.cap)
        self.poll_budget = self._poll_budget(rates)

    def _poll_budget(self, states: list[MeterState]) -> PollBudget:
        """Jobs may spend what the user's other calls leave of each request limit."""
        rate, per, headroom = inf if self._rates else 1.0, 60.0, HEADROOM
        sends, now = self._history.sends, clock()
        for quota, state in zip(self._rates, states, strict=True):
            assert quota.per
            limit = effective_limit(quota.limit, quota.assumed, state.learned.announced)
            others = max(0, state.used - (len(sends) - bisect(sends, now - quota.per - 1)))
            left = max(limit - 1.2 * others, 0.2 * limit)
            # A burst must be made up for while it is in the window, or all polls stall later.
            recent = len(sends) - bisect(sends, now - quota.per * (1 - AHEAD))
            left = max(min(1.1 * left, (left - recent) / AHEAD), left / 2)
            headroom = max(headroom, min(HEADROOM + others / limit / 3, 0.25))
            rate, per = min((rate, per), (left / quota.per, quota.per))
        return PollBudget(rate, per, headroom)
