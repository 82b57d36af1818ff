"""OpenTelemetry metrics, as an `on_event` hook."""

from __future__ import annotations

import re
from collections.abc import Mapping

try:
    from opentelemetry.metrics import Counter, MeterProvider, get_meter
except ImportError as error:
    raise ImportError("aiosluice.otel needs the `otel` extra of aiosluice") from error

from ._core.events import Event

__all__ = ["Metrics"]

_WAITS = (0.001, 0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
_AMOUNTS = {
    "admitted": ("aiosluice.reserved", "Reserved at admission"),
    "settled": ("aiosluice.settled", "Finally counted"),
}
_UNITS = {
    "requests": "{request}",
    "tokens": "{token}",
    "output_tokens": "{token}",
    "jobs": "{job}",
    "points": "{point}",
    "bytes": "By",
    "seconds": "s",
}


class Metrics:
    """`Session(..., on_event=Metrics())` records to the global meter provider, or the one given."""

    def __init__(self, meter_provider: MeterProvider | None = None) -> None:
        self._meter = meter = get_meter("aiosluice", meter_provider=meter_provider)
        self._events = meter.create_counter("aiosluice.events", "{event}", "Steps in calls' lives")
        self._wait = meter.create_histogram(
            "aiosluice.wait", "s", "Time in the queue", explicit_bucket_boundaries_advisory=_WAITS
        )
        self._counters: dict[tuple[str, str], Counter] = {}  # by the event's kind and the unit

    def __call__(self, event: Event) -> None:
        whose = _known({"budget": event.budget, "gen_ai.request.model": event.model})
        outcome = {"http.response.status_code": event.status, "error.type": event.error}
        self._events.add(1, {**whose, "kind": event.kind, **_known(outcome)})
        if event.kind == "admitted":
            self._wait.record(event.seconds, whose)
        if event.kind in _AMOUNTS:
            for unit, amount in event.amounts.items():
                self._counter(event.kind, unit).add(amount, whose)

    def _counter(self, kind: str, unit: str) -> Counter:
        """An instrument has one unit, so each of a limiter's units has its own."""
        if (kind, unit) not in self._counters:
            (name, text), word = _AMOUNTS[kind], _as_name(unit)
            symbol = _UNITS.get(unit, f"{{{word[:60]}}}")
            self._counters[kind, unit] = self._meter.create_counter(f"{name}.{word}", symbol, text)
        return self._counters[kind, unit]


def _known(attributes: Mapping[str, str | int | None]) -> dict[str, str | int]:
    return {name: value for name, value in attributes.items() if value}


def _as_name(unit: str) -> str:
    """An instrument's name is short, in ASCII and lower case."""
    plain = re.sub(r"[ .-]", "_", unit.lower())
    return re.sub(r"[^a-z0-9_]", lambda other: f"u{ord(other[0]):04x}", plain)[:200]
