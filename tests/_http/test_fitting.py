import asyncio
import json
import math
import random

import pytest
from support import CHAT, ask, call, chat, now, reply, serve, session, start, virtual

from aiosluice import providers
from aiosluice.testing import Userbot

pytestmark = virtual

FITTED = providers.userbot(fit_max_tokens=True)

LENGTHS = {
    "long-tailed": lambda i, draw: draw.lognormvariate(math.log(120), 0.6),
    "two kinds": lambda i, draw: draw.uniform(0.8, 1.2) * (1500 if draw.random() < 0.1 else 50),
    "rarely long": lambda i, draw: draw.uniform(0.8, 1.2) * (3000 if draw.random() < 0.02 else 80),
    "often long": lambda i, draw: 3000 if draw.random() < 0.2 else 40,
    "growing": lambda i, draw: draw.uniform(0.8, 1.2) * (60 if i < 400 else 600),
    "shrinking": lambda i, draw: draw.uniform(0.8, 1.2) * (900 if i < 100 else 60),
}


@pytest.mark.parametrize("kind", LENGTHS)
async def test_fitting_multiplies_calls_with_no_cut_and_little_repeated(kind):
    def length(prompt):
        return math.ceil(LENGTHS[kind](int(prompt.split()[0]), random.Random(prompt)))

    async def caller():
        for i in numbers:
            answer = await ask(api, f"{i} " + "word " * 80)
            assert answer["choices"][0]["finish_reason"] == "stop"
            useful.append(answer["usage"]["total_tokens"])

    numbers, useful = iter(range(1200)), []
    simulator = Userbot(answer=length, latency=0.04, generation=lambda tokens: 1 + tokens / 60)
    async with simulator as server, session(FITTED, server) as api:
        await asyncio.gather(*(caller() for _ in range(200)))
        status = await api.status()
    paid = sum(c.tokens for c in server.log)
    assert set(server.statuses) == {200}
    assert (status.repeats, status.repeated_tokens) == (len(server.log) - 1200, paid - sum(useful))
    assert status.repeated_tokens < 0.05 * paid
    assert now() < 60 + 2.5 * paid / 1000


async def test_an_answer_is_asked_again_up_to_the_vendors_default():
    async with (
        Userbot(answer=lambda prompt: 10**6 if prompt == "endless" else 10) as server,
        session(FITTED, server) as api,
    ):
        for _ in range(30):
            await ask(api)
        answer = await ask(api, "endless")
        assert "asked again" in str(await api.status())
    assert answer["usage"]["completion_tokens"] == 16_384
    assert sum(c.tokens for c in server.log[30:-1]) < 0.7 * 16_384


@pytest.mark.parametrize(
    "fields", [{"max_tokens": 3}, {"max_completion_tokens": 3}, {"stream": True}]
)
async def test_a_callers_ceiling_and_streams_are_left_alone(fields):
    cut = {"choices": [{"finish_reason": "length"}]}
    async with serve(lambda *_: reply(200, cut)) as server, session(FITTED, server) as api:
        await call(api, "POST", CHAT, json=chat(**fields))
    assert [json.loads(seen.body) for seen in server.seen] == [chat(**fields)]


async def test_the_callers_body_is_not_changed_and_a_large_answer_arrives_whole():
    body, answer = chat(), {"text": "x" * 3_000_000}
    async with serve(lambda *_: reply(200, answer)) as server, session(FITTED, server) as api:
        async with api.post(CHAT, json=body) as response:
            assert json.loads(await response.content.read()) == answer
    assert (body, json.loads(server.seen[0].body)) == (chat(), chat(max_tokens=8192))


async def test_a_queued_call_sends_its_body_as_it_was_when_called():
    provider, body = providers.userbot(requests=1, fit_max_tokens=True), chat()
    async with serve(lambda *_: reply()) as server, session(provider, server) as api:
        tasks = []
        for text in "ABC":
            body["messages"][0]["content"] = text
            tasks.append(await start(call(api, "POST", CHAT, json=body)))
        await asyncio.gather(*tasks)
    assert [json.loads(seen.body)["messages"][0]["content"] for seen in server.seen] == list("ABC")


async def test_a_limit_below_the_default_ceiling_still_fits():
    provider = providers.userbot(tokens=2000, fit_max_tokens=True)
    async with Userbot(tokens=2000) as server, session(provider, server) as api:
        await asyncio.gather(*(ask(api, f"{i} " * 300) for i in range(10)))
    assert server.statuses == {200: 10}
