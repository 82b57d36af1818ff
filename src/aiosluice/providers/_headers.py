"""What reply headers say about a budget, in each dialect. Junk is ignored; nothing raises."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

import http_sf

from .._core.feedback import Reading

Headers = Mapping[str, str]  # with names in any letter case

LONGEST = 400 * 86_400  # no budget resets later than this
_NUMBER = r"[0-9]{1,18}(?:\.[0-9]{1,18})?"
_PLAIN = re.compile(rf"\s*({_NUMBER})\s*(?:[,;]|$)")
_DURATION = re.compile(rf"(?:({_NUMBER})h)?(?:({_NUMBER})m)?(?:({_NUMBER})s)?(?:({_NUMBER})ms)?")

# unit, then the header names with {} for limit, remaining or reset, then whether it refills evenly
_FAMILIES = [
    ("requests", "x-ratelimit-{}", False),
    ("requests", "x-rate-limit-{}", False),
    ("requests", "ratelimit-{}", False),
    ("requests", "x-ratelimit-{}-requests", True),
    ("tokens", "x-ratelimit-{}-tokens", True),
    ("tokens", "x-ratelimit-{}-project-tokens", True),
    ("requests", "anthropic-ratelimit-requests-{}", True),
    ("tokens", "anthropic-ratelimit-input-tokens-{}", True),
    ("output_tokens", "anthropic-ratelimit-output-tokens-{}", True),
]
# The likeliest first.
PERIODS = {"minute": 60, "second": 1, "hour": 3600, "day": 86_400, "month": 30 * 86_400}


class _Names(NamedTuple):
    unit: str
    limit: str
    reset: str
    period: str  # the header that gives it, in seconds
    refills: bool
    window: float | None  # if the names themselves give it


def _names(unit: str, pattern: str, refills: bool, window: float | None = None) -> _Names:
    limit, reset, period = map(pattern.format, ("limit", "reset", "renewalperiod"))
    return _Names(unit, limit, reset, period, refills, window)


# By the name of the header that says what remains.
_NAMES = {
    pattern.format("remaining"): _names(unit, pattern, refills)
    for unit, pattern, refills in _FAMILIES
} | {
    f"x-ratelimit-remaining-{word}-{period}": _names(
        unit, f"x-ratelimit-{{}}-{word}-{period}", False, window
    )
    for word, unit in (("requests", "requests"), ("req", "requests"), ("tokens", "tokens"))
    for period, window in PERIODS.items()
}


def number(text: str | None) -> float | None:
    """A leading number of 0 or more, as in `12` or `12, 12;w=1`."""
    match = _PLAIN.match(text) if text else None
    return float(match[1]) if match else None


def _instant(text: str) -> float | None:
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        with suppress(ValueError, OverflowError, IndexError):
            moment = parse(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _delay(text: str) -> float | None:
    """Seconds, as in `12` or `6m0s`. None for anything else, such as an epoch time."""
    if (value := number(text)) is not None:
        return value if value < 1e9 else None
    if parts := _DURATION.fullmatch(text):
        sizes = zip(parts.groups(), (3600, 60, 1, 0.001), strict=True)
        return sum(float(count or 0) * size for count, size in sizes)
    return None


def seconds(text: str | None, headers: Headers, wall: float) -> float | None:
    """The wait that a delay, duration, date or epoch time stands for.

    Absolute times are read against the server's `Date`, and `wall` only if it sent none.
    """
    text = (text or "").strip()
    if not 0 < len(text) <= 100:
        return None
    value = _delay(text)
    if value is None:
        epoch = number(text)
        moment = _instant(text) if epoch is None else epoch / 1000 if epoch >= 1e12 else epoch
        if moment is None:
            return None
        value = max(0, moment - (_instant(headers.get("date", "")[:100]) or wall))
    return value if value <= LONGEST else None


def retry_after(headers: Headers, wall: float) -> float | None:
    """None if the server gave no wait. A wait of zero is none."""
    millis = number(headers.get("retry-after-ms"))
    if millis and millis / 1000 <= LONGEST:
        return millis / 1000
    return seconds(headers.get("retry-after"), headers, wall) or None


def request_id(headers: Headers) -> str | None:
    return headers.get("x-request-id") or headers.get("request-id")


def read_budget(headers: Headers, wall: float) -> list[Reading]:
    """The tightest reading for each unit and period."""
    found = list(_ietf(headers)) if "ratelimit" in headers else []
    for name in headers:
        if name[0] in "xXrRaA" and (names := _NAMES.get(name.lower())):
            found += filter(None, [_reading(number(headers[name]), names, headers, wall)])
    if not found or number(headers.get("age")):  # a cached reply tells of the past
        return []
    found.sort(key=lambda reading: (-reading.remaining, reading.reset or 0))
    bucket = headers.get("x-ratelimit-resource") or headers.get("x-ratelimit-bucket")
    tightest = {(reading.unit, reading.window): reading for reading in found}.values()
    return [r._replace(bucket=bucket[:100]) if bucket else r for r in tightest]


def _reading(
    remaining: float | None, names: _Names, headers: Headers, wall: float
) -> Reading | None:
    if remaining is None:
        return None
    limit = number(headers.get(names.limit)) or None
    text = (headers.get(f"{names.reset}-after") or headers.get(names.reset) or "").strip()
    reset = seconds(text, headers, wall)
    # Where a limit does not refill, the same names carry a bare number.
    refills = names.refills and number(text) is None
    window = names.window or number(headers.get(names.period)) or None
    window = window or next((w for q, w in _policies(headers).values() if q == limit), None)
    dated = reset is not None and _delay(text) is None
    return Reading(names.unit, remaining, limit, reset, window, refills, dated=dated)


def _structured(headers: Headers, name: str, kind: str) -> Any:
    text = ", ".join(value for key, value in headers.items() if key.lower() == name)
    with suppress(ValueError, IndexError):
        return http_sf.parse(text[:2000].encode("ascii"), tltype=kind)
    return ()


def _count(value: object, most: float = 1e18) -> float | None:
    return float(value) if type(value) is int and 0 <= value <= most else None


def _policies(headers: Headers) -> dict[str, tuple[float | None, float | None]]:
    """Each request policy's quota and window, by name. Older drafts name it by its quota."""
    if "ratelimit-policy" not in headers:
        return {}
    return {
        str(name): (_count(terms.get("q", name)), _count(terms.get("w"), LONGEST) or None)
        if str(terms.get("qu", "requests")) == "requests"
        else (-1, None)
        for name, terms in _structured(headers, "ratelimit-policy", "list")
    }


def _ietf(headers: Headers) -> Iterator[Reading]:
    policies = _policies(headers)
    states = _structured(headers, "ratelimit", "list")
    if not states and (fields := _structured(headers, "ratelimit", "dictionary")):  # draft 07
        limit, remaining, reset = (
            fields.get(n, [None])[0] for n in ("limit", "remaining", "reset")
        )
        policies.setdefault(str(limit), (_count(limit), None))
        states = [(limit, {"r": remaining, "t": reset})]
    for name, state in states:
        quota, window = policies.get(str(name), (None, None))
        left = _count(state.get("a", state.get("r")))
        if left is not None and quota != -1:
            wait = _count(state.get("w", state.get("t")), LONGEST)
            yield Reading("requests", left, quota or None, wait, window)
