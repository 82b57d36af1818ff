"""What a session learns from usage, and what it does with a call that may be too large."""

import asyncio
import json

import pytest
from support import CHAT, ask, call, chat, now, reply, serve, session, virtual

from aiosluice import NeverFits, providers
from aiosluice.testing import Userbot

pytestmark = virtual


def usage(prompt):
    return reply(200, {"usage": {"prompt_tokens": prompt, "completion_tokens": 1}})


@pytest.mark.parametrize("first", ["hi", "Say hello to the whole world, please."])
async def test_a_burst_after_one_short_prompt_draws_no_429(first):
    def count(text):
        return 2 if text == first else len(text) // 3

    async with Userbot(tokenizer=count) as server, session(providers.userbot(), server) as api:
        await ask(api, first, max_tokens=5)
        await asyncio.gather(*(ask(api, f"{first} " * 60, max_tokens=5) for _ in range(200)))
    assert server.statuses == {200: 201}


async def test_token_ids_are_counted_exactly():
    async with Userbot() as server, session(providers.userbot(), server) as api:
        await call(api, "POST", "/v1/embeddings", json={"model": "m", "input": "word " * 900})
        for ids in [7] * 5000, [[7] * 2500] * 2:
            quote = api.quote("POST", "/v1/embeddings", json={"model": "m", "input": ids})
            assert 5000 <= quote.prompt <= 5025


@pytest.mark.parametrize(
    ("plain", "adding"),
    [
        ({}, {"previous_response_id": "r"}),
        ({}, {"web_search_options": {}}),
        ({"tools": [{"type": "function"}]}, {"tools": [{"type": "web_search"}]}),
    ],
)
async def test_input_that_the_server_adds_is_expected_only_of_calls_like_those(plain, adding):
    async with serve(lambda *_: usage(30_000)) as server:
        async with session(providers.userbot(), server) as api:
            for _ in range(3):
                await ask(api, max_tokens=5, **adding)
            assert api.quote("POST", CHAT, json=chat(**adding)).prompt >= 30_000
            assert api.quote("POST", CHAT, json=chat(**plain)).prompt < 30


@pytest.mark.parametrize("cost", [85, 9000])
async def test_an_images_cost_is_learned_and_leaves_text_alone(cost):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    async with serve(lambda *_: usage(cost)) as server, session(providers.userbot(), server) as api:
        for _ in range(10):
            await ask(api, [image], max_tokens=5)
        assert 0.95 <= api.quote("POST", CHAT, json=chat([image] * 3)).prompt / (3 * cost) <= 1.3
        assert api.quote("POST", CHAT, json=chat()).prompt < 30


async def test_a_call_over_the_whole_limit_is_refused_once_and_pauses_nobody():
    async with Userbot() as server, session(providers.userbot(), server) as api:
        await ask(api, "word " * 500, max_tokens=5)
        with pytest.raises(NeverFits) as caught:
            await ask(api, "word " * 52_000, max_tokens=5)
        refused_at = now()
        await ask(api, max_tokens=5)
    assert caught.value.sent
    assert [sent.status for sent in server.log] == [200, 429, 200]
    assert server.log[-1].at - refused_at < 0.1


async def test_a_large_call_that_probably_fits_is_sent_again():
    async with Userbot() as server, session(providers.userbot(), server) as api:
        server.script(429, {"message": "Rate limit for public API exceeded"})
        await ask(api, "word " * 40_000, max_tokens=5)
    assert server.statuses == {429: 1, 200: 1}


class TestAnthropicsCache:
    PATH, MARK = "/v1/messages", {"cache_control": {"type": "ephemeral"}}

    def turn(self, number, size, model="m", on_body=False):
        texts = ["word " * size, *(f"turn {n}" for n in range(number))]
        messages = [{"role": "user", "content": text} for text in texts]
        if not on_body:
            messages[-1]["content"] = [{"type": "text", "text": texts[-1], **self.MARK}]
        body = {"model": model, "messages": messages, "max_tokens": 100}
        return body | self.MARK if on_body else body

    def server(self, tokens, first):
        def answer(request, n):
            field = first if n == 0 else "cache_read_input_tokens"
            return reply(200, {"usage": {"input_tokens": 5, field: tokens, "output_tokens": 9}})

        return serve(answer)

    @pytest.mark.parametrize("on_body", [False, True])
    @pytest.mark.parametrize(
        ("size", "first"),
        [(20_000, "cache_creation_input_tokens"), (150_000, "cache_read_input_tokens")],
    )
    async def test_a_long_conversation_does_not_wait(self, size, first, on_body):
        async with self.server(size, first) as server:
            async with session(providers.anthropic(50, 30_000), server) as api:
                for number in range(20):
                    await call(api, "POST", self.PATH, json=self.turn(number, size, "m", on_body))
        assert now() < 5

    @pytest.mark.parametrize("change", ["time", "text", "model", "haiku"])
    async def test_what_will_not_be_read_free_is_reserved(self, change):
        model = "claude-3-5-haiku-latest" if change == "haiku" else "m"
        async with self.server(5000, "cache_creation_input_tokens") as server:
            async with session(providers.anthropic(50, 30_000), server) as api:
                await call(api, "POST", self.PATH, json=self.turn(0, 5000, model))
                await asyncio.sleep(301 if change == "time" else 1)
                body = self.turn(1, 5000 + (change == "text"), "n" if change == "model" else model)
                assert api.quote("POST", self.PATH, json=body).prompt >= 5000


@pytest.mark.parametrize(
    ("preset", "method", "path"),
    [
        (providers.anthropic, "POST", "/v1/messages/count_tokens"),
        (providers.anthropic, "POST", "/v1/messages/batches"),
        (providers.openai, "POST", "/v1/batches/b/cancel"),
        (providers.openai, "POST", "/v1/files"),
        (providers.openai, "GET", "/v1/responses/r"),
        (providers.gemini, "POST", "/v1beta/models/m:countTokens"),
    ],
)
async def test_a_call_that_spends_no_limit_is_charged_to_none(preset, method, path):
    async with serve(lambda *_: usage(900)) as server, session(preset(2, 1000), server) as api:
        for _ in range(5):
            await call(api, method, path, json=chat("word " * 9000, max_tokens=5))
        await ask(api, max_tokens=5)
    assert now() < 5


@pytest.mark.parametrize(
    ("provider", "path", "fields", "said", "unsaid"),
    [
        (providers.userbot(), CHAT, {}, "fit_max_tokens=True", "stream"),
        (providers.userbot(), CHAT, {"stream": True}, "include_usage", "fit_max_tokens"),
        (providers.userbot(), CHAT, {"max_completion_tokens": 5}, "ceiling_fields=", "fit_"),
        (providers.openai(), "/v1/responses", {"stream": True}, "without usage", "include_usage"),
        (providers.anthropic(), "/v1/messages", {"stream": True}, "without usage", "include_usage"),
        (providers.gemini(), "/models/m:streamGenerateContent", {}, "without usage", "include_"),
    ],
)
async def test_advice_fits_the_call(caplog, provider, path, fields, said, unsaid):
    async with serve(lambda *_: reply()) as server, session(provider, server) as api:
        await call(api, "POST", path, data=json.dumps(chat(**fields)))
    assert said in caplog.text
    assert unsaid not in " ".join(caplog.messages)
