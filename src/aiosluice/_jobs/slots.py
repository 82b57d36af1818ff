"""One owner's job slots as the store records them, where every session and process sees them.

A job's slot is an entry whose note says how to poll it. The entry is emptied when the job ends and
stays for a while, so that no late word brings it back. A second entry exists, briefly and renewed,
while some session follows the job.
"""

from __future__ import annotations

import json
import secrets
from bisect import bisect
from collections import deque
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from .._core.limits import Scope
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


class JobSlots:
    """What it tells is as of the last `refresh`."""

    def __init__(self, origin: Origin, history: JobHistory, owner: Owner) -> None:
        self._limiter, self._history = origin.limiter, history
        quotas = origin.limiter.quotas(Scope(key=owner.key, account=owner.account))
        slots = [q for q in quotas.declared if q.per is None and q.id.unit == "jobs"]
        if not slots:
            raise ValueError(f"{origin.provider.name} has no job limit: add Slots(n, unit='jobs')")
        self._slots = slots[0]
        self._rates = [
            quota for quota in quotas.declared if quota.per and quota.id.unit == "requests"
        ]
        # Where accounts count their jobs together, an entry's id must tell them apart.
        shared = owner.account is not None and "account" not in dict(self._slots.id.scope)
        self._qualifier = f"@{json.dumps(owner.account)}" if shared else ""
        self._take_in([MeterState(quota.id) for quota in (self._slots, *self._rates)])

    def shares_jobs_with(self, other: JobSlots) -> bool:
        return (self._slots.id, self._qualifier) == (other._slots.id, other._qualifier)

    def hold_unknown(self, lapse: float, entry: str | None = None) -> str:
        """Hold a slot for a job whose id is not known. Gives the entry's id."""
        entry = entry or layout.SUBMIT + secrets.token_hex(8)
        self._put(entry, 1, lapse, layout.NOTE_SUBMITTED)
        return entry

    def free_unknown(self, entry: str) -> None:
        self._put(entry, 0, 0, "")

    def hold(self, job_id: str, note: JobNote) -> None:
        self._put(layout.JOB + self._name(job_id), 1, note.rules.lapse, note.dump())

    def mark_followed(self, job_id: str, seconds: float = FOLLOWED_FOR) -> None:
        self._put(layout.FOLLOWED + self._name(job_id), 0, seconds, layout.NOTE_FOLLOWED)

    def end(self, job_id: str, *, by_webhook: bool) -> None:
        note = layout.NOTE_WEBHOOK if by_webhook else layout.NOTE_POLLED
        self._put(layout.JOB + self._name(job_id), 0, ENDED_FOR, note)

    def has_ended(self, job_id: str) -> bool:
        return self._notes.get(layout.JOB + self._name(job_id), (1,))[0] == 0

    def has_webhooks(self) -> bool:
        return any(note == layout.NOTE_WEBHOOK for _, note in self._notes.values())

    def unfollowed(self) -> Iterator[tuple[str, JobNote]]:
        for entry, (amount, note) in self._notes.items():
            name = entry.removeprefix(layout.JOB)
            if name != entry and amount and layout.FOLLOWED + name not in self._notes:
                job_id, end = json.JSONDecoder().raw_decode(name)
                if name[end:] in ("", self._qualifier):
                    yield job_id, JobNote.load(note)

    async def refresh(self) -> None:
        self._take_in(await self._limiter.read([self._slots, *self._rates]))

    def _name(self, job_id: str) -> str:
        return json.dumps(job_id) + self._qualifier

    def _put(self, entry: str, amount: float, ttl: float, note: str) -> None:
        self._limiter.put(self._slots, Entry(entry, amount, ttl, note=note))

    def _take_in(self, states: list[MeterState]) -> None:
        slots, *rates = states
        self._notes = slots.notes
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
