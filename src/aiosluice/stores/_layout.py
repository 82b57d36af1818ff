"""Every name that a shared store holds. None is derived from a Python name.

Changing a string here changes a stored format, which needs a new `VERSION` and a migration.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from .._core.errors import StoreUnavailable
from .._core.quota import MeterId

# Version 1 had no SQLite clock, one Redis index for all budgets, no buckets, and a `share` of the
# limit in place of `allowed`.
VERSION = 2


def unknown_version(found: object) -> StoreUnavailable:
    return StoreUnavailable(
        f"it holds layout version {found!r} and this release knows version {VERSION}: "
        "upgrade aiosluice, or use another store"
    )


# A meter's name is JSON: its budget, its unit, its period (0 if it has none) and its scope.

_KIND_PREFIXES: dict[Any, str] = {"bucket": "burst of ", "server": "allowance of ", "count": ""}
_SERVER_REQUESTS = "allowance"


def meter_name(id: MeterId) -> str:
    unit = _KIND_PREFIXES[id.kind] + id.unit
    if (id.kind, id.unit) == ("server", "requests"):
        unit = _SERVER_REQUESTS
    return json.dumps([id.budget, unit, float(id.per or 0), dict(id.scope)])


def meter_id(name: str) -> MeterId:
    """Raises `ValueError` or `TypeError` for text that is no meter's name."""
    budget, unit, per, scope = json.loads(name)
    if unit == _SERVER_REQUESTS and not per:
        unit = _KIND_PREFIXES["server"] + "requests"
    kind, prefix = next(pair for pair in _KIND_PREFIXES.items() if str.startswith(unit, pair[1]))
    pairs = tuple(dict(scope).items())
    return MeterId(budget, unit.removeprefix(prefix), float(per) or None, pairs, kind)


def name_prefix(budget: str | None) -> str:
    """How the names of a budget's meters begin, or those of every budget's."""
    return "[" if budget is None else f"[{json.dumps(budget)},"


def key_digest(api_key: str) -> str:
    return hashlib.sha256(api_key.encode(errors="surrogatepass")).hexdigest()[:16]


# A meter's state. These tables lead from the name in the code to the stored one.

METER_FIELDS = {
    "used": "used",
    "pinned": "pinned",
    "open": "open",
    "peak": "peak",
    "peak_until": "peak_until",
    "limit": "limit",
    "expires": "expires",
    "claim": "claim",
    "bucket": "bucket",
    "learned": "advice",
}
LEARNED_FIELDS = {
    "expires": "until",
    "announced": "announced",
    "paused_until": "paused_until",
    "remaining": "floor",
    "cap": "cap",
    "probe_at": "look_at",
    "heard_at": "heard",
    "stated": "told",
    "total": "total",
    "allowed": "allowed",
    "window": "window",
    "pace": "pace",
    "in_flight": "in_flight",
    "lesson": "lesson",
}
VERSION_1_SHARE = "share"
BUCKET_FIELDS = {"level": "level", "since": "since", "rate": "rate"}
LESSON_FIELDS = {
    "allowed": "allowed",
    "window": "window",
    "declared": "declared",
    "pace": "pace",
    "unit": "unit",
    "in_flight": "in_flight",
    "patience": "patience",
    "depth": "depth",
    "confirmed": "confirmed",
    "strikes": "strikes",
    "sustained": "sustained",
    "struck": "struck",
    "since": "since",  # this and the last are lists: time, requests, tokens
}


def to_stored(value: object, fields: Mapping[str, str]) -> dict[str, Any]:
    return {stored: getattr(value, field) for field, stored in fields.items()}


def from_stored(saved: Mapping[str, Any], fields: Mapping[str, str]) -> dict[str, Any]:
    """A field that an earlier version did not store is left out."""
    return {field: saved[stored] for field, stored in fields.items() if stored in saved}


# SQLite

SQLITE_TABLES = (
    "CREATE TABLE aiosluice_layout (version INT, born REAL)",
    "CREATE TABLE aiosluice_meters (name TEXT PRIMARY KEY, state TEXT, expires REAL) WITHOUT ROWID",
    "CREATE INDEX aiosluice_idle ON aiosluice_meters (expires)",
    "CREATE TABLE aiosluice_entries (meter TEXT, id TEXT, amount REAL, pinned INT, open INT,"
    " note TEXT, expires REAL, PRIMARY KEY (meter, id)) WITHOUT ROWID",
    "CREATE INDEX aiosluice_expiry ON aiosluice_entries (meter, expires)",
)
SQLITE_CLOCK_TABLE = "CREATE TABLE aiosluice_clock (now REAL, wall REAL, uptime REAL, boot TEXT)"

# Redis. An entry is the list: amount, pinned, open, note.

_PREFIX = "{aiosluice}:"  # the hash tag puts every key in one slot of a cluster
REDIS_LAYOUT = f"{_PREFIX}layout"
REDIS_BUDGETS = f"{_PREFIX}budgets"
REDIS_VERSION_1_INDEX = f"{_PREFIX}meters"
REDIS_NAMES = {
    "layout": {"version": "version", "born": "born"},
    "state": "",  # the field of a meter's hash that holds its state; the others are entries
    "meter": {**METER_FIELDS, "born": "born"},
    "learned": {**LEARNED_FIELDS, "expires": "ends"},
    "version_1_share": VERSION_1_SHARE,
    "bucket": BUCKET_FIELDS,
    "claim": {"id": "id", "amount": "amount", "rank": "rank", "expires": "ends"},
}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def redis_budget(budget: str) -> str:
    """A budget's member in `REDIS_BUDGETS`."""
    return _digest(name_prefix(budget))


def redis_index(budget_digest: str) -> str:
    return f"{_PREFIX}{budget_digest}:meters"


def redis_meter(name: str) -> tuple[str, str]:
    """The keys of a meter's hash of entries, and of its sorted set of their expiry times."""
    key = _PREFIX + _digest(name)
    return f"{key}:entries", f"{key}:expiry"


# Jobs are entries in the meter of their slots. An id holds ASCII JSON, whatever the job is called.

JOB, FOLLOWED, SUBMIT = "job:", "followed:", "submit:"  # how the ids of their entries begin
NOTE_FOLLOWED, NOTE_SUBMITTED = "followed", "submitted"
NOTE_POLLED, NOTE_WEBHOOK = "polled", "webhook"  # of an ended job: how that became known
JOB_NOTE_FIELDS = {"poll": "poll", "kind": "kind", "since": "since", "rules": "rules"}
JOB_RULE_FIELDS = {
    "id_field": "id_field",
    "status_field": "status_field",
    "active": "active",
    "failed": "failed",
    "deadline": "deadline",
    "lapse": "lapse",
    "webhook": "webhook",
    "safety_poll": "safety_poll",
}
KEY_IN_POLL_URL = "{key}"
