"""The httpx2 transport, under the real OpenAI and Anthropic SDKs and under a plain client."""

import asyncio
import gc
import gzip
import io
import json
import pickle
import socket
import ssl
from collections import deque
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import NamedTuple

import anthropic
import anyio
import httpx2
import openai
import pytest
from aiohttp import web

from aiosluice import (
    MemoryStore,
    NeverFits,
    Provider,
    QuotaExhausted,
    Rate,
    RetriesExhausted,
    Retry,
    Session,
    Slots,
    WaitTooLong,
    providers,
)
from aiosluice.httpx2 import Transport
from aiosluice.testing import BackResto, Userbot

pytestmark = pytest.mark.looptime

KEY = "sk-very-secret"
HELLO = [{"role": "user", "content": "Ciao"}]
LONG = [{"role": "user", "content": "word " * 800}]
ATTEMPTS = Retry().attempts
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading certificates for each test is slow


class Seen(NamedTuple):
    at: float
    headers: dict
    body: bytes


class Scripted:
    """A loopback server that gives its replies in order, and then repeats the last."""

    def __init__(self, *replies):
        self.replies, self.log, self.handlers = deque(replies), [], set()

    async def __aenter__(self):
        self.runner = web.ServerRunner(web.Server(self.handle), shutdown_timeout=0.1)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *error):
        for handler in self.handlers:
            handler.cancel()
        await self.runner.cleanup()

    async def handle(self, request):
        self.handlers.add(asyncio.current_task())
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.log.append(Seen(now(), headers, await request.read()))
        reply = self.replies.popleft() if len(self.replies) > 1 else self.replies[0]
        return await reply(request)


def now():
    return asyncio.get_running_loop().time()


def says(status, document=None, headers=None):
    async def reply(request):
        return web.json_response(document or {}, status=status, headers=headers)

    return reply


def writes(data, *, then=None, status=200, kind="text/event-stream", zipped=False):
    """Sends `data` in small pieces, and `then` does something other than end the body."""

    async def reply(request):
        headers = {"Content-Type": kind, **({"Content-Encoding": "gzip"} if zipped else {})}
        response = web.StreamResponse(status=status, headers=headers)
        await response.prepare(request)
        body = gzip.compress(data) if zipped else data
        for start in range(0, len(body), 100):
            await response.write(body[start : start + 100])
        if then:
            await asyncio.sleep(1)
            await then(request)
        return response

    return reply


async def drops(request):
    request.transport.abort()
    return web.Response()


async def hangs(request):
    await asyncio.Event().wait()


def events(*documents):
    named = (f"event: {d['type']}\n" if "type" in d else "" for d in documents)
    lines = (f"{name}data: {json.dumps(d)}\n\n" for name, d in zip(named, documents, strict=True))
    return "".join(lines).encode()


def completion(prompt=10, answer=20):
    choice = {"index": 0, "message": {"role": "assistant", "content": "Salve"}}
    usage = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
    return {"id": "c", "choices": [{**choice, "finish_reason": "stop"}], "usage": usage}


def message(**usage):
    return {
        "id": "m",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [{"type": "text", "text": "Salve"}],
        "usage": {"input_tokens": 10, "output_tokens": 20, **usage},
    }


CHUNK = {"id": "c", "choices": [{"index": 0, "delta": {"content": "Salve"}}]}
START = {"type": "message_start", "message": {**message(output_tokens=1), "content": []}}


class Client:
    """A transport, with each kind of client on top of it."""

    def __init__(self, provider, url, *, timeout=None, **options):
        options.setdefault("store", MemoryStore())
        options.setdefault("transport", httpx2.AsyncHTTPTransport(verify=TLS))
        self.transport = Transport(provider, **options)
        self.http = httpx2.AsyncClient(
            transport=self.transport, base_url=url, timeout=None, follow_redirects=True
        )
        # max_retries=0 is forgotten throughout.
        self._options = {"api_key": KEY, "http_client": self.http, "timeout": timeout}
        self._url = url

    def openai(self, **body):
        sdk = openai.AsyncOpenAI(base_url=f"{self._url}/v1", **self._options)
        return sdk.chat.completions.create(**{"model": "m", "messages": HELLO, **body})

    def anthropic(self, **body):
        sdk = anthropic.AsyncAnthropic(base_url=self._url, **self._options)
        return sdk.messages.create(**{"model": "m", "messages": HELLO, "max_tokens": 50, **body})

    def ask(self, sdk, **body):
        return getattr(self, sdk.__name__)(**body)

    async def used(self, unit):
        status = await self.transport.status()
        return sum(row.used for row in status.limits if row.unit == unit and row.per)

    async def slots(self):
        status = await self.transport.status()
        [row] = [row for row in status.limits if row.unit == "requests" and not row.per]
        return row.used


@pytest.fixture
async def connect():
    """Starts a server, and gives it with a client."""
    async with AsyncExitStack() as stack:

        async def connect(provider, server, **options):
            client = Client(provider, (await stack.enter_async_context(server)).url, **options)
            stack.push_async_callback(client.http.aclose)
            return server, client

        yield connect


@pytest.fixture(params=[openai, anthropic], ids=["openai", "anthropic"])
def sdk(request):
    return request.param


def preset(sdk, **limits):
    return getattr(providers, sdk.__name__)(**{"requests": 100, "tokens": 10_000, **limits})


def success(sdk, headers=None):
    return says(200, completion() if sdk is openai else message(), headers)


def one_at_a_time(provider):
    return replace(provider, limits=(*provider.limits, Slots(1)))


# Gating


async def test_a_burst_through_the_openai_sdk_draws_no_429(connect):
    server = Userbot(tokens=1000, answer=lambda prompt: 200)
    _, client = await connect(providers.userbot(tokens=1000), server)
    replies = await asyncio.gather(*(client.openai(max_tokens=300) for _ in range(20)))
    assert server.statuses == {200: 20}
    assert [reply.usage.completion_tokens for reply in replies] == [200] * 20
    assert {call.key for call in server.log} == {KEY}


async def test_calls_wait_for_the_window_and_the_sdks_timeout_does_not(connect, sdk):
    server, client = await connect(preset(sdk, requests=2), Scripted(success(sdk)), timeout=20)
    await asyncio.gather(*(client.ask(sdk) for _ in range(5)))
    times = [seen.at for seen in server.log]
    assert len(times) == 5
    assert all(60 <= late - early < 65 for early, late in zip(times, times[2:], strict=False))


async def test_a_plain_client_has_a_budget_for_each_key(connect):
    server, client = await connect(providers.backresto(requests=2), BackResto(requests=2))
    for key in "aabba":
        await client.http.get("/v1/restaurants", headers={"Authorization": f"Bearer {key}"})
    assert server.statuses == {200: 5}
    assert [call.at - server.log[0].at >= 60 for call in server.log] == [False] * 4 + [True]


async def test_a_session_and_a_transport_share_a_budget(connect):
    provider, store = providers.backresto(requests=1), MemoryStore()
    server, client = await connect(provider, BackResto(requests=1), store=store)
    await client.http.get("/v1/restaurants", headers={"Authorization": f"Bearer {KEY}"})
    async with Session(provider, server.url, api_key=KEY, store=store) as api:
        with pytest.raises(WaitTooLong):
            await api.get("/v1/restaurants", max_wait=0)


async def test_the_default_transport_sends_and_reports():
    transport = Transport(providers.backresto(), store=MemoryStore())
    assert (await transport.status()).limits == ()
    async with BackResto() as server, httpx2.AsyncClient(transport=transport, timeout=None) as http:
        await http.get(server.url, headers={"Authorization": f"Bearer {KEY}"})
        status = str(await transport.status())
    assert "1 of 300 requests" in status
    assert KEY not in status


async def test_limits_are_learned_from_headers(connect, sdk):
    name = "x-ratelimit-{}-requests" if sdk is openai else "anthropic-ratelimit-requests-{}"
    headers = {name.format("limit"): "1", name.format("remaining"): "0"}
    provider = getattr(providers, sdk.__name__)()
    server, client = await connect(provider, Scripted(success(sdk, headers)))
    await asyncio.gather(client.ask(sdk), client.ask(sdk))
    assert server.log[1].at - server.log[0].at >= 60


# Settlement


async def test_a_reply_settles_at_its_usage(connect):
    _, client = await connect(providers.userbot(), Userbot())
    reply = await client.openai(max_tokens=5000)
    assert await client.used("tokens") == reply.usage.total_tokens < 5000


async def test_a_stream_holds_its_reservation_and_then_settles(connect):
    _, client = await connect(providers.userbot(), Userbot())
    stream = await client.openai(max_tokens=5000, **WITH_USAGE)
    await anext(stream)
    assert await client.used("tokens") > 5000
    chunks = [chunk async for chunk in stream]
    assert await client.used("tokens") == chunks[-1].usage.total_tokens < 5000


async def test_a_stream_without_usage_keeps_its_reservation(connect):
    _, client = await connect(providers.userbot(), Userbot())
    chunks = [chunk async for chunk in await client.openai(max_tokens=5000, stream=True)]
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert await client.used("tokens") > 5000


async def test_a_gzipped_reply_is_decoded_once_and_settles(connect):
    reply = writes(json.dumps(completion()).encode(), kind="application/json", zipped=True)
    _, client = await connect(providers.userbot(), Scripted(reply))
    assert (await client.openai()).choices[0].message.content == "Salve"
    assert await client.used("tokens") == 30


async def test_a_gzipped_stream_settles(connect):
    data = events(CHUNK, {**completion(), "choices": []}) + b"data: [DONE]\n\n"
    _, client = await connect(providers.userbot(), Scripted(writes(data, zipped=True)))
    assert len([chunk async for chunk in await client.openai(**WITH_USAGE)]) == 2
    assert await client.used("tokens") == 30


async def test_a_cut_stream_keeps_its_reservation_and_frees_its_slot(connect):
    server, client = await connect(
        one_at_a_time(providers.userbot()), Scripted(writes(events(CHUNK), then=drops))
    )
    stream = await client.openai(max_tokens=5000, **WITH_USAGE)
    await anext(stream)
    with pytest.raises((openai.APIConnectionError, httpx2.TransportError)):
        await anext(stream)
    assert await client.used("tokens") > 5000
    assert (await client.slots(), len(server.log)) == (0, 1)


@pytest.mark.parametrize("how", ["closed", "dropped unread", "dropped half read"])
async def test_an_abandoned_stream_frees_its_slot(connect, sdk, how):
    reply = writes(events(CHUNK if sdk is openai else START), then=hangs)
    _, client = await connect(one_at_a_time(preset(sdk)), Scripted(reply))
    stream = await client.ask(sdk, stream=True)
    if how != "dropped unread":
        await anext(stream)
    assert await client.slots() == 1
    if how == "closed":
        await stream.close()
    else:
        del stream
        gc.collect()
        await asyncio.sleep(1)
    assert await client.slots() == 0
    assert await client.used("tokens") > 0


async def test_a_fitted_ceiling_never_cuts_the_callers_answer(connect):
    server, client = await connect(
        providers.userbot(fit_max_tokens=True),
        Userbot(answer=lambda prompt: 900 if prompt.startswith("word") else 20),
    )
    for _ in range(6):
        await client.openai()
    reply = await client.openai(messages=LONG)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 900)
    assert (await client.transport.status()).repeats == len(server.log) - 7 > 0
    assert await client.used("tokens") == sum(call.tokens for call in server.log)


async def test_a_fitted_ceiling_is_not_taken_for_the_callers_after_a_redirect(connect):
    cut = completion()
    cut["choices"][0]["finish_reason"] = "length"
    whole, moved = says(200, completion()), says(307, headers={"Location": "/v2/chat/completions"})
    _, client = await connect(
        providers.userbot(fit_max_tokens=True), Scripted(whole, moved, says(200, cut), whole)
    )
    await client.openai()
    assert (await client.openai()).choices[0].finish_reason == "stop"


# The vendors' rules


@pytest.mark.parametrize(("messages", "max_tokens"), [(HELLO, 3000), (LONG, 3000), (LONG, 500)])
async def test_openai_charges_the_larger_of_prompt_and_ceiling_with_no_refund(
    connect, messages, max_tokens
):
    provider = providers.openai(100, 10_000, tokenizer=lambda text: len(text) // 4)
    _, client = await connect(provider, Scripted(says(200, completion())))
    await client.openai(messages=messages, max_completion_tokens=max_tokens)
    assert await client.used("tokens") == pytest.approx(max(max_tokens, 1000), abs=20)


async def test_anthropic_does_not_charge_max_tokens(connect):
    provider = providers.anthropic(100, 1000, output_tokens=1000)
    _, client = await connect(provider, Scripted(says(200, message())), max_wait=0)
    for _ in range(3):
        await client.anthropic(max_tokens=8000)
    assert (await client.used("tokens"), await client.used("output_tokens")) == (30, 60)


async def test_anthropic_charges_cache_writes_but_not_reads(connect):
    reply = message(cache_creation_input_tokens=200, cache_read_input_tokens=5000)
    _, client = await connect(preset(anthropic), Scripted(says(200, reply)))
    await client.anthropic(messages=LONG)
    assert await client.used("tokens") == 210


async def test_anthropic_stream_usage_is_cumulative(connect):
    deltas = (
        {"type": "message_delta", "delta": {}, "usage": {"input_tokens": None, "output_tokens": n}}
        for n in (15, 40)
    )
    reply = writes(events(START, *deltas, {"type": "message_stop"}))
    _, client = await connect(preset(anthropic, output_tokens=1000), Scripted(reply))
    assert len([event async for event in await client.anthropic(stream=True)]) == 4
    assert (await client.used("tokens"), await client.used("output_tokens")) == (10, 40)


async def test_anthropic_calls_wait_while_the_output_window_is_full(connect):
    provider = preset(anthropic, output_tokens=100)
    server, client = await connect(provider, Scripted(says(200, message(output_tokens=150))))
    await client.anthropic()
    await client.anthropic()
    assert server.log[1].at - server.log[0].at >= 60


SPEND_LIMIT = {
    "type": "rate_limit_error",
    "details": {"error_code": "enforced_spend_limit_reached"},
}


@pytest.mark.parametrize(
    ("sdk", "error"),
    [
        (openai, {"type": "insufficient_quota", "code": "credit_balance_exhausted"}),
        (openai, {"code": "rate_limit_exceeded", "message": "Request too large for m"}),
        (anthropic, SPEND_LIMIT),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_final_429_is_sent_once_and_is_the_sdks_own_error(connect, sdk, error, stream):
    server, client = await connect(preset(sdk), Scripted(says(429, {"error": error})))
    with pytest.raises(sdk.RateLimitError) as caught:
        await client.ask(sdk, stream=stream)
    assert caught.value.response.json() == {"error": error}
    assert len(server.log) == 1


# Retries and errors


async def test_retries_obey_the_server_and_each_is_counted(connect, sdk):
    replies = says(429, headers={"Retry-After": "7"}), says(529), drops, success(sdk)
    server, client = await connect(preset(sdk), Scripted(*replies))
    assert (await client.ask(sdk)).id in ("c", "m")
    assert server.log[1].at - server.log[0].at >= 7
    assert len({seen.body for seen in server.log}) == 1
    assert await client.used("requests") == len(server.log) == 4


@pytest.mark.parametrize(
    ("reply", "error", "sends"),
    [
        pytest.param(says(429, None, {"retry-after": "1"}), "RateLimitError", ATTEMPTS, id="429"),
        pytest.param(says(503), "APIStatusError", ATTEMPTS, id="503"),
        pytest.param(says(400), "BadRequestError", 1, id="400"),
        pytest.param(says(401), "AuthenticationError", 1, id="401"),
        pytest.param(says(500, None, {"x-should-retry": "false"}), "APIStatusError", 1, id="told"),
        pytest.param(drops, "APIConnectionError", ATTEMPTS, id="dropped"),
        pytest.param(hangs, "APITimeoutError", 1, id="timeout"),
        pytest.param(writes(b"{", then=drops), "APIConnectionError", 1, id="cut body"),
        pytest.param(writes(b"{", then=hangs), "APITimeoutError", 1, id="stalled body"),
    ],
)
async def test_attempts_do_not_multiply(connect, sdk, reply, error, sends):
    server, client = await connect(one_at_a_time(preset(sdk)), Scripted(reply), timeout=20)
    with pytest.raises(getattr(sdk, error)):
        await client.ask(sdk)
    assert (len(server.log), await client.slots()) == (sends, 0)

    server.replies = deque([success(sdk)])  # the failure is not held against the next call
    assert (await client.ask(sdk)).id in ("c", "m")


async def test_one_calls_failure_is_not_anothers(connect, sdk):
    async def by_model(request):
        reply = drops if (await request.json())["model"] == "bad" else success(sdk)
        return await reply(request)

    _, client = await connect(preset(sdk), Scripted(by_model))
    calls = (client.ask(sdk, model=model) for model in ("bad", "good"))
    bad, good = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(bad, sdk.APIConnectionError)
    assert good.id in ("c", "m")


async def test_a_refused_connection_spends_nothing(sdk):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        client = Client(preset(sdk), f"http://127.0.0.1:{deaf.getsockname()[1]}")
        async with client.http:
            with pytest.raises(sdk.APIConnectionError):
                await client.ask(sdk)
            assert await client.used("requests") == 0


async def test_an_untrusted_certificate_is_not_tried_again(connect):
    tries = []

    def untrusted(request):
        tries.append(request)
        raise httpx2.ConnectError("untrusted") from ssl.SSLCertVerificationError()

    inner = httpx2.MockTransport(untrusted)
    _, client = await connect(providers.backresto(), BackResto(), transport=inner)
    with pytest.raises(httpx2.ConnectError):
        await client.http.get("/")
    assert (len(tries), await client.used("requests")) == (1, 0)


async def test_a_refusal_with_a_cut_body_is_still_retried(connect, sdk):
    replies = writes(b"{", then=drops, status=429), success(sdk)
    server, client = await connect(preset(sdk), Scripted(*replies))
    await client.ask(sdk)
    assert [seen.headers["x-stainless-retry-count"] for seen in server.log] == ["0", "0"]


async def test_an_answer_with_a_cut_body_is_an_error(connect):
    provider = Provider("acme", Slots(1))
    _, client = await connect(provider, Scripted(writes(b"{", then=drops, status=404)))
    with pytest.raises(httpx2.TransportError):
        await client.http.get("/")
    assert await client.slots() == 0


async def test_never_fits_comes_through_at_once(connect, sdk):
    server, client = await connect(preset(sdk, tokens=100), Scripted(success(sdk)))
    began = now()
    with pytest.raises(NeverFits, match="Not sent") as caught:
        await client.ask(sdk, messages=LONG)
    assert (server.log, now()) == ([], began)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.limit, str(copy)) == (NeverFits, 100, str(caught.value))


async def test_wait_too_long_comes_through_with_its_retry_after(connect, sdk):
    server, client = await connect(preset(sdk, requests=1), Scripted(success(sdk)), max_wait=5)
    await client.ask(sdk)
    with pytest.raises(WaitTooLong) as caught:
        await client.ask(sdk)
    assert caught.value.retry_after == pytest.approx(60, abs=2)
    assert (len(server.log), caught.value.sent) == (1, False)


async def test_a_429_that_outlasts_max_wait_is_the_sdks_own_error(connect, sdk):
    reply = says(429, headers={"Retry-After": "30"})
    server, client = await connect(preset(sdk), Scripted(reply), max_wait=5)
    with pytest.raises(sdk.RateLimitError) as caught:
        await client.ask(sdk)
    assert (len(server.log), caught.value.response.headers["retry-after"]) == (1, "30")


@pytest.mark.parametrize(
    ("status", "error", "sends"), [(402, QuotaExhausted, 1), (503, RetriesExhausted, ATTEMPTS)]
)
async def test_a_plain_client_gets_our_errors_without_the_key(connect, status, error, sends):
    server, client = await connect(providers.userbot(), Scripted(says(status, {"echo": KEY})))
    with pytest.raises(error) as caught:
        await client.http.get("/", headers={"Authorization": f"Bearer {KEY}"})
    assert (caught.value.status, len(server.log)) == (status, sends)
    assert KEY not in f"{caught.value} {vars(caught.value)}"


@pytest.mark.parametrize(("headers", "sends"), [({}, 1), ({"Idempotency-Key": "1"}, 2)])
async def test_a_post_that_may_have_acted_is_repeated_only_if_safe(connect, headers, sends):
    server, client = await connect(Provider("acme", Rate(10)), Scripted(says(502), says(200)))
    response = await client.http.post("/", json={}, headers=headers)
    assert (len(server.log), response.is_success) == (sends, sends == 2)


# Redirects and bodies


@pytest.mark.parametrize("name", ["x-api-key", "api-key", "authorization", "x-acme-token"])
async def test_a_key_follows_a_redirect_only_within_its_origin(connect, name):
    provider = Provider("acme", Rate(10), auth=providers.Auth("x-acme-token", ""))
    here = says(307, headers={"Location": "/moved"})
    async with Scripted(here, says(200)) as other:
        away = says(307, headers={"Location": other.url})
        server, client = await connect(provider, Scripted(here, away))
        assert (await client.http.post("/", content=b"body", headers={name: KEY})).is_success
    assert [seen.headers[name] for seen in server.log] == [KEY, KEY]
    assert [(KEY in str(seen.headers), seen.body) for seen in other.log] == [(False, b"body")] * 2
    assert await client.used("requests") == 2


async def test_an_sdks_key_stays_at_its_origin(connect, sdk):
    async with Scripted(success(sdk)) as other:
        away = says(307, headers={"Location": other.url})
        server, client = await connect(preset(sdk), Scripted(away))
        await client.ask(sdk, extra_headers={"x-api-key": KEY})
    assert [KEY in str(seen.headers) for seen in server.log + other.log] == [True, False]


@pytest.mark.parametrize("form", [False, True], ids=["bytes", "file in a form"])
async def test_a_body_is_replayed_whole(connect, form):
    data = bytes(range(256)) * 300
    server, client = await connect(Provider("acme", Rate(10)), Scripted(says(429), says(200)))
    body = {"files": {"file": io.BytesIO(data)}} if form else {"content": data}
    assert (await client.http.post("/", **body)).is_success
    first, second = server.log
    assert data in first.body
    assert first.body == second.body


@pytest.mark.parametrize("form", [False, True], ids=["generator", "unseekable file in a form"])
async def test_a_body_that_cannot_be_replayed_is_refused(connect, form):
    async def pieces():
        yield b"only once"

    class Unseekable(io.BytesIO):
        def seek(self, *where):
            raise io.UnsupportedOperation

    server, client = await connect(Provider("acme", Rate(10)), Scripted(says(429), says(200)))
    body = {"files": {"file": Unseekable(b"only once")}} if form else {"content": pieces()}
    with pytest.raises(RetriesExhausted, match="cannot be read twice"):
        await client.http.post("/", **body)
    assert [b"only once" in seen.body for seen in server.log] == [True]


# Cancellation


@pytest.mark.parametrize("scope", ["asyncio", "anyio"])
@pytest.mark.parametrize(
    "reply",
    [hangs, writes(b"{", then=hangs), writes(b"{", then=hangs, status=503), says(503)],
    ids=["before the headers", "in the body", "in a refusal's body", "between attempts"],
)
async def test_cancellation_leaks_nothing(connect, sdk, reply, scope):
    provider, retry = one_at_a_time(preset(sdk)), Retry(backoff=20)
    server, client = await connect(provider, Scripted(reply), retry=retry)

    async def impatient(seconds):
        with pytest.raises(TimeoutError):
            if scope == "asyncio":
                await asyncio.wait_for(client.ask(sdk), seconds)
            else:
                with anyio.fail_after(seconds):
                    await client.ask(sdk)

    first = asyncio.create_task(impatient(10))
    await asyncio.sleep(2)
    await asyncio.gather(first, impatient(3))  # in line, wherever the first holds the slot
    assert (await client.slots(), (await client.transport.status()).waiting) == (0, 0)
    assert await client.used("requests") == len(server.log) > 0

    server.replies = deque([success(sdk)])
    assert (await client.ask(sdk)).id in ("c", "m")
    await asyncio.sleep(62)
    assert (await client.used("requests"), await client.used("tokens")) == (0, 0)
