"""The snippets of docs/clients.md run as in a notebook, with the real libraries."""

import ast
import asyncio
import json
import re
import socket
from pathlib import Path

import pytest
from aiohttp import web
from support import serve

from aiosluice import WaitTooLong, call_options

PAGE = (Path(__file__).parents[2] / "docs/clients.md").read_text(encoding="utf-8")
SNIPPETS = dict(
    re.findall(r"^## ([^\n]+)\n(?:(?!^## ).)*?^```py\n(import .*?)^```", PAGE, re.M | re.S)
)
CALLS = {
    "OpenAI": 2,
    "Anthropic": 2,
    "LangChain": 6,
    "pydantic-ai": 1,
    "google-genai": 3,
    "Groq": 1,
}
USED = 4321  # no call here reserves as much, so only settlement can bring a count to it

# A long prompt would raise the estimates, and so the later reservations.
USAGE = {"prompt_tokens": 1, "completion_tokens": USED - 1, "total_tokens": USED}
TEXT = {"role": "assistant", "content": "Salve"}


def events(*documents):
    lines = (f"data: {d if isinstance(d, str) else json.dumps(d)}\n\n" for d in documents)
    return web.Response(text="".join(lines), content_type="text/event-stream")


async def vendors(request, n):
    body, path = await request.json(), request.path
    head = {"id": "c", "created": 1, "model": body.get("model")}
    if "/models/gemini" in path:
        answer = {
            "candidates": [{"content": {"role": "model", "parts": [{"text": "Salve"}]}}],
            "usageMetadata": {"promptTokenCount": USED, "totalTokenCount": USED},
        }
        return events(answer) if "stream" in path else web.json_response(answer)
    if path.endswith("/messages"):
        usage = {"input_tokens": USED, "output_tokens": 1}
        content = [{"type": "text", "text": "Salve"}]
        return web.json_response({**head, "role": "assistant", "content": content, "usage": usage})
    if path.endswith("/embeddings"):
        data = [{"index": i, "embedding": [0.5, 1.0]} for i in range(len(body["input"]))]
        return web.json_response({**head, "data": data, "usage": USAGE})
    choice = {"index": 0, "finish_reason": "stop"}
    if body.get("stream"):
        asked = body.get("stream_options", {}).get("include_usage")
        last = [{**head, "choices": [], "usage": USAGE}] if asked else []
        return events({**head, "choices": [{**choice, "delta": TEXT}]}, *last, "[DONE]")
    answer = {"object": "chat.completion", "choices": [{**choice, "message": TEXT}], "usage": USAGE}
    return web.json_response({**head, **answer})


@pytest.fixture
async def server(monkeypatch):
    """Every library is pointed at it, and may look up no other host."""
    look_up, others = socket.getaddrinfo, []

    def loopback_only(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise socket.gaierror(f"{host} is not on loopback")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    async with serve(vendors) as server:
        for vendor in ("OPENAI", "ANTHROPIC", "GOOGLE", "GROQ"):
            monkeypatch.setenv(f"{vendor}_API_KEY", "key")
        for name in ("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL", "GROQ_BASE_URL"):
            monkeypatch.setenv(name, server.url)
        for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
            monkeypatch.setenv(name, f"{server.url}/v1")
        for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2", "GOOGLE_GENAI_USE_VERTEXAI"):
            monkeypatch.setenv(name, "false")
        yield server
    assert others == []


def run_cell(code):
    names = {}

    async def cell():
        if pending := eval(compile(code, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
            await pending

    asyncio.run(cell())
    return names


@pytest.mark.parametrize("library", sorted({*SNIPPETS, *CALLS}))
async def test_every_call_is_counted_and_settled(server, library):
    names = await asyncio.to_thread(run_cell, SNIPPETS[library])
    rows = [row for row in (await names["transport"].status()).limits if row.per == 60]
    calls = CALLS[library]
    assert len(server.seen) == sum(row.used for row in rows if row.unit == "requests") == calls
    assert sum(row.settled for row in rows if row.unit == "tokens") == calls * USED
    await asyncio.to_thread(names["transport"].close)


async def test_call_options_reach_the_threads_of_a_langchain_batch(server):
    def batch():
        names = run_cell(SNIPPETS["LangChain"])
        with names["transport"], call_options(tokens=200_000, max_wait=0):
            return names["chat"].batch(["a", "b"], return_exceptions=True)

    assert [type(result) for result in await asyncio.to_thread(batch)] == [WaitTooLong] * 2


async def test_groq_gives_our_error_as_a_cause(server):
    import groq

    names = await asyncio.to_thread(run_cell, SNIPPETS["Groq"])
    create, question = names["client"].chat.completions.create, names["messages"]
    with call_options(tokens=30_000, max_wait=0), pytest.raises(groq.APIConnectionError) as caught:
        await asyncio.to_thread(create, model="llama-3.3-70b-versatile", messages=question)
    assert isinstance(caught.value.__cause__, WaitTooLong)
    await asyncio.to_thread(names["client"].close)
