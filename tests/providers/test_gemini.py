"""Vendors that keep the model, the ceiling and the usage in places of their own."""

import json

import pytest
from click.testing import CliRunner
from support import CHAT, KEY, call, chat, serve, session, streamer, used, virtual

from aiosluice import MemoryStore, Provider, Rate, Session, providers
from aiosluice.cli.run import run

PATH = "/v1beta/models/flash:"
BODY = {"contents": [{"parts": [{"text": "word " * 100}]}]}
FIRST = json.dumps({"usageMetadata": {"promptTokenCount": 120, "totalTokenCount": 120}})
LAST = json.dumps({"usageMetadata": {"promptTokenCount": 120, "totalTokenCount": 900}})


def test_the_model_and_the_ceiling_are_found():
    api = Session(providers.gemini(10, 1000), "http://127.0.0.1", store=MemoryStore())
    body = {**BODY, "generationConfig": {"maxOutputTokens": 5000}}
    quote = api.quote("POST", f"{PATH}generateContent", json=body)
    assert (quote.model, quote.ceiling, quote.amounts["tokens"]) == ("flash", 5000, quote.prompt)


@virtual
@pytest.mark.parametrize(
    ("action", "chunks"),
    [
        ("generateContent", [LAST]),
        ("streamGenerateContent", [f"[{FIRST}", f",\r\n{LAST}]"]),
        ("streamGenerateContent?alt=sse", [f"data: {FIRST}\r\n\r\n", f"data: {LAST}\r\n\r\n"]),
    ],
)
async def test_only_input_is_charged(action, chunks):
    async with serve(streamer([chunk.encode() for chunk in chunks])) as server:
        async with session(providers.gemini(10, 1000), server) as api:
            await call(api, "POST", PATH + action, json=BODY)
            assert await used(api) == 120
    assert server.seen[0].headers["x-goog-api-key"] == KEY


@virtual
@pytest.mark.parametrize("form", ["data: %s\n\ndata: [DONE]\n\n", "%s"])
async def test_usage_may_be_nested(form):
    event = {"x_groq": {"usage": {"total_tokens": 42}}, "choices": [{"usage": {}}]}
    tokens = providers.Tokens(usage_fields=("usage", "x_groq.usage"))
    async with serve(streamer([(form % json.dumps(event)).encode()])) as server:
        async with session(Provider("a", Rate(999, unit="tokens"), tokens=tokens), server) as api:
            await call(api, "POST", CHAT, json=chat(max_tokens=500))
            assert await used(api) == 42


@pytest.mark.parametrize(
    ("provider", "path", "written"),
    [
        ("gemini", f"{PATH}generateContent", '{"generationConfig":{"topK":1,"maxOutputTokens":7}}'),
        ("openai", CHAT, '"model":"m","max_completion_tokens":7}'),
        ("openai", "/v1/responses", '"model":"m","max_output_tokens":7}'),
        ("userbot", CHAT, '"model":"m","max_tokens":7}'),
    ],
)
def test_run_writes_the_ceiling_where_the_provider_reads_it(tmp_path, provider, path, written):
    (source := tmp_path / "in.jsonl").write_text('{"generationConfig": {"topK": 1}}\n')
    options = f"--provider {provider} --path {path} --model m --max-tokens 7 --dry-run".split()
    result = CliRunner().invoke(run, [str(source), "--base-url", "http://127.0.0.1", *options])
    assert written in result.output
