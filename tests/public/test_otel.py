"""The metrics, as the real OpenTelemetry SDK collects them."""

import asyncio

import httpx2
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.semconv._incubating.attributes.gen_ai_attributes import GEN_AI_REQUEST_MODEL
from opentelemetry.semconv.attributes.error_attributes import ERROR_TYPE
from opentelemetry.semconv.attributes.http_attributes import HTTP_RESPONSE_STATUS_CODE

from aiosluice import Limiter, MemoryStore, QuotaExhausted, Rate, Session, WaitTooLong, providers
from aiosluice.httpx2 import Transport
from aiosluice.otel import Metrics
from aiosluice.testing import Userbot

pytestmark = pytest.mark.looptime

MODEL, ERROR, STATUS = GEN_AI_REQUEST_MODEL, ERROR_TYPE, HTTP_RESPONSE_STATUS_CODE
KEY = "sk-very-secret"
CHAT = "/v1/chat/completions"
BODY = {"model": "m", "messages": [{"role": "user", "content": "Ciao"}], "max_tokens": 500}


class Collector:
    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)
        self.hook = Metrics(self.provider)

    def points(self, name, **attributes):
        [resource] = self.reader.get_metrics_data().resource_metrics
        [scope] = resource.scope_metrics
        return [
            point
            for metric in scope.metrics
            for point in metric.data.data_points
            if metric.name == f"aiosluice.{name}" and attributes.items() <= point.attributes.items()
        ]

    def total(self, name, **attributes):
        return sum(point.value for point in self.points(name, **attributes))


@pytest.fixture
def metrics():
    collector = Collector()
    yield collector
    collector.provider.shutdown()


async def test_a_limiters_amounts_and_waits(metrics):
    limiter = Limiter(Rate(1), Rate(1000, unit="tokens"), name="acme", on_event=metrics.hook)
    for _ in range(2):
        async with limiter.reserve(tokens=300, model="m") as permit:
            permit.settle(tokens=120)
    with pytest.raises(WaitTooLong):
        await limiter.reserve(tokens=1, model="m", max_wait=0).__aenter__()

    whose = {"budget": "acme", MODEL: "m"}
    assert metrics.total("reserved.tokens", **whose) == 600
    assert metrics.total("reserved.requests", **whose) == 2
    assert metrics.total("settled.tokens", **whose) == 240
    assert metrics.total("events", kind="admitted", **whose) == 2
    assert metrics.total("events", kind="gave_up", **{ERROR: "WaitTooLong"}, **whose) == 1
    [wait] = metrics.points("wait", **whose)
    assert (wait.count, wait.min, wait.max) == (2, 0, pytest.approx(60, abs=1))
    assert wait.explicit_bounds[0] == 0.001


async def test_a_sessions_retries_and_usage(metrics):
    options = {"store": MemoryStore(), "on_event": metrics.hook}
    async with Userbot() as server, Session(providers.userbot(), server.url, **options) as api:
        server.script(429)
        server.script(503)  # which has no usage, so its reservation stands

        async def chat(model):
            async with api.post(CHAT, json={**BODY, "model": model}) as response:
                return (await response.json())["usage"]["total_tokens"]

        used = [await chat("a"), *await asyncio.gather(chat("b"), chat("b"))]

    assert metrics.total("events", kind="admitted") == len(server.log) == 5
    assert metrics.total("events", kind="throttled", **{STATUS: 429}) == 1
    assert {p.attributes[STATUS] for p in metrics.points("events", kind="retried")} == {429, 503}
    assert metrics.total("settled.tokens", **{MODEL: "a"}) == pytest.approx(used[0] + 520, abs=20)
    assert metrics.total("settled.tokens", **{MODEL: "b"}) == used[1] + used[2]
    assert metrics.total("reserved.tokens") > 5 * 500
    assert metrics.points("events", kind="gave_up") == []


async def test_no_attribute_holds_a_key(metrics):
    options = {"store": MemoryStore(), "on_event": metrics.hook}
    async with Limiter(Rate(1), on_event=metrics.hook).reserve(key=KEY):
        pass
    async with Userbot() as server:
        url = f"{server.url}?key={KEY}"
        server.script(429, {"message": f"Slow down, {KEY}"})
        server.script(402, {"message": f"No credit for {KEY}"}, times=2)
        async with Session(providers.userbot(), url, api_key=KEY, **options) as api:
            with pytest.raises(QuotaExhausted):
                await api.post(CHAT, json=BODY)
        transport = Transport(providers.userbot(), **options)
        async with httpx2.AsyncClient(transport=transport, timeout=None) as http:
            with pytest.raises(QuotaExhausted):
                await http.post(url, json=BODY, headers={"Authorization": f"Bearer {KEY}"})

    assert metrics.total("events", kind="gave_up", **{ERROR: "QuotaExhausted"}) == 2
    assert KEY not in metrics.reader.get_metrics_data().to_json()
    names = {name for point in metrics.points("events") for name in point.attributes}
    assert names == {"budget", MODEL, "kind", STATUS, ERROR}


async def test_the_global_provider_is_the_default(metrics, monkeypatch):
    monkeypatch.setattr("opentelemetry.metrics._internal._METER_PROVIDER", metrics.provider)
    async with Limiter(Rate(1), on_event=Metrics()):
        pass
    [point] = metrics.points("events")
    assert (point.value, point.attributes) == (1, {"budget": "limiter", "kind": "admitted"})


async def test_each_instrument_has_one_unit(metrics):
    units = ["tokens", "GPU seconds", "页"]
    limiter = Limiter(*(Rate(9, unit=unit, default=1) for unit in units), on_event=metrics.hook)
    async with limiter:
        pass
    [scope] = metrics.reader.get_metrics_data().resource_metrics[0].scope_metrics
    assert {metric.name: metric.unit for metric in scope.metrics} == {
        "aiosluice.events": "{event}",
        "aiosluice.wait": "s",
        "aiosluice.reserved.requests": "{request}",
        "aiosluice.reserved.tokens": "{token}",
        "aiosluice.reserved.gpu_seconds": "{gpu_seconds}",
        "aiosluice.reserved.u9875": "{u9875}",
    }
