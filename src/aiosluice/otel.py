"""OpenTelemetry metrics, as an `on_event` hook."""

from __future__ import annotations

try:
    from opentelemetry.metrics import MeterProvider, get_meter
except ImportError as error:
    raise ImportError("aiosluice.otel needs the `otel` extra of aiosluice") from error

from ._core.events import Event

__all__ = ["Metrics"]

_WAITS = (0.001, 0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)


class Metrics:
    """`Session(..., on_event=Metrics())` records to the global meter provider, or the one given."""

    def __init__(self, meter_provider: MeterProvider | None = None) -> None:
        meter = get_meter("aiosluice", meter_provider=meter_provider)
        self._events = meter.create_counter("aiosluice.events", "{event}", "Steps in calls' lives")
        self._wait = meter.create_histogram(
            "aiosluice.wait", "s", "Time in line", explicit_bucket_boundaries_advisory=_WAITS
        )
        self._amounts = {
            "admitted": meter.create_counter("aiosluice.reserved", "", "Units reserved"),
            "settled": meter.create_counter("aiosluice.settled", "", "Units finally counted"),
        }

    def __call__(self, event: Event) -> None:
        whose = {"budget": event.budget, **({"model": event.model} if event.model else {})}
        details = {"kind": event.kind, "status": event.status, "error": event.error}
        self._events.add(1, {**whose, **{name: value for name, value in details.items() if value}})
        if event.kind == "admitted":
            self._wait.record(event.seconds, whose)
        if counter := self._amounts.get(event.kind):
            for unit, amount in event.amounts.items():
                counter.add(amount, {**whose, "unit": unit})
