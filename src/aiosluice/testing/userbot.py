"""Userbot's LLM API: tokens reserved on arrival and corrected at the end."""

import asyncio
import base64
import hashlib
import json
import math
import random
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Unpack

from aiohttp import web

from .server import Call, Options, Simulator, reply, require_positive

CHAT, EMBEDDINGS = "/v1/chat/completions", "/v1/embeddings"
CEILINGS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
DEFAULT_CEILING = 16_384
MAX_BYTES = 30_000_000
MAX_TOOLS = 128
CHUNKS = 4


class _Answer(NamedTuple):
    """A chat completion, whether it goes whole or in pieces. Lengths are in tokens."""

    head: dict[str, Any]
    prompt: int
    length: int  # of each of its `n` choices
    is_cut: bool
    n: int
    text: str | None  # None for filler

    @property
    def usage(self) -> dict[str, int]:
        written = self.length * self.n
        total = self.prompt + written
        return {"prompt_tokens": self.prompt, "total_tokens": total, "completion_tokens": written}

    def choices(self, field: str, length: int, last: bool) -> list[dict[str, Any]]:
        content = self.text[: 4 * length] if self.text else "bla " * length
        message = {"role": "assistant", "content": content}
        finish = ("length" if self.is_cut else "stop") if last else None
        return [{"index": i, field: message, "finish_reason": finish} for i in range(self.n)]


class Userbot(Simulator):
    """Sliding windows of `requests` and `tokens` for each model, summed over all keys.

    `answer` maps a prompt's text to the length in tokens of its uncut answer: by default
    long-tailed, with a median of 100. `generation` maps that many tokens to seconds: by default
    0.3 s plus 80 tokens a second, scaled by `per / 60`. `tokenizer` counts a text's tokens, in
    place of `chars_per_token`.

    A text's embedding is `vector(text)`, of `dimensions` numbers unless the request sets its own.
    A request gets 400 if it has more than `max_inputs` texts, or one for which `refuses` is true.

    Userbot does not publish these, so they are assumed: OpenAI's paths, shapes and streams;
    `chars_per_token` as the input estimate; that refused calls are free; that a corrected
    reservation keeps its start time; 413 over 30,000,000 bytes and 400 over 128 tools.
    """

    _per_model = True

    def __init__(
        self,
        requests: int = 500,
        tokens: int = 60_000,
        per: float = 60,
        *,
        chars_per_token: float = 4,
        tokenizer: Callable[[str], int] | None = None,
        answer: Callable[[str], int] | None = None,
        generation: Callable[[int], float] | None = None,
        dimensions: int = 4,
        max_inputs: int | None = None,
        refuses: Callable[[str], bool] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(requests, per, **options)
        require_positive(tokens=tokens, chars_per_token=chars_per_token, dimensions=dimensions)
        self._dimensions, self._max_inputs, self._refuses = dimensions, max_inputs, refuses
        self.embedded: list[list[str]] = []  # the texts of each embeddings request that was served
        self.tokens = tokens
        self._count_tokens = tokenizer or (lambda text: math.ceil(len(text) / chars_per_token))
        self._answer = answer or self._typical_answer
        self._generation = generation or (lambda tokens: (0.3 + tokens / 80) * per / 60)

    def vector(self, text: str, dimensions: int | None = None) -> list[float]:
        """The embedding that this text gets. It depends on the text alone, and means nothing."""
        size = dimensions or self._dimensions
        noise = hashlib.shake_128(text.encode(errors="surrogatepass")).digest(2 * size)
        return [number / 2**15 for number in struct.unpack(f"<{size}h", noise)]

    def _read_embeddings(self, body: dict[str, Any]) -> tuple[list[str], int, int]:
        texts = body["input"] if isinstance(body["input"], list) else [body["input"]]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise ValueError("input must be a string or a list of strings")
        if self._max_inputs is not None and len(texts) > self._max_inputs:
            raise ValueError(f"more than {self._max_inputs} inputs")
        if self._refuses and any(map(self._refuses, texts)):
            raise ValueError("an input cannot be embedded")
        if not isinstance(size := body.get("dimensions", 1), int) or size < 1:
            raise ValueError("dimensions must be a positive integer")
        return texts, 0, 1

    def _embedding(self, body: dict[str, Any], index: int, text: str) -> dict[str, Any]:
        vector: Any = self.vector(text, body.get("dimensions"))
        if body.get("encoding_format") == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        return {"object": "embedding", "index": index, "embedding": vector}

    def _typical_answer(self, prompt: str) -> int:
        return math.ceil(100 * random.Random(f"{self._seed} {prompt!a}").lognormvariate(0, 0.7))

    def _packed_answer(self, body: dict[str, Any]) -> str | None:
        """A call of `aiosluice run --pack` is answered with an object that has the same ids."""
        with suppress(ValueError, TypeError, LookupError, AttributeError):
            text = body["messages"][-1]["content"]
            if text.startswith('{"r1"') and not body.get("stream"):
                prompts = json.loads(text).items()
                return json.dumps({id: "bla " * self._answer(prompt) for id, prompt in prompts})
        return None

    async def _respond(self, request: web.Request, call: Call, body: Any) -> web.StreamResponse:
        if call.method != "POST" or call.path not in (CHAT, EMBEDDINGS):
            return reply(404, {"message": f"Only POST {CHAT} and {EMBEDDINGS} exist"})
        if len(await request.read()) > MAX_BYTES:
            return reply(413, {"message": "The request body is over 30 MB"})
        try:
            if call.model is None:
                raise ValueError("the body must be a JSON object with a model")
            texts, ceiling, n = (read_chat if call.path == CHAT else self._read_embeddings)(body)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            return reply(400, {"message": f"Invalid request: {error!r}"})
        prompt = sum(map(self._count_tokens, texts))
        reserved = prompt + ceiling * n
        ledger = self._ledger(call.model)
        if ledger.requests >= self.requests or ledger.tokens + reserved > self.tokens:
            return reply(429, {"message": "Rate limit for public API exceeded"})
        entry = ledger.book(call.at, tokens=reserved)
        call.tokens = reserved

        def settle(tokens: int) -> None:
            call.tokens = tokens
            ledger.correct(entry, tokens)

        if call.path == EMBEDDINGS:
            return await self._embed(call, body, texts, prompt)
        packed = self._packed_answer(body)
        wanted = math.ceil(len(packed) / 4) if packed else self._answer(texts[0])
        created = int(self._wall(call.at))
        head = {"id": f"chatcmpl-{len(self.log)}", "created": created, "model": call.model}
        answer = _Answer(head, prompt, min(wanted, ceiling), wanted > ceiling, n, packed)
        if body.get("stream"):
            return await self._stream(request, call, body.get("stream_options"), answer, settle)
        await asyncio.sleep(self._generation(answer.length))
        settle(answer.usage["total_tokens"])
        choices = answer.choices("message", answer.length, last=True)
        whole = {"object": "chat.completion", "choices": choices, "usage": answer.usage}
        return reply(200, head | whole)

    async def _embed(
        self, call: Call, body: dict[str, Any], texts: list[str], tokens: int
    ) -> web.Response:
        self.embedded.append(texts)
        await asyncio.sleep(self._generation(0))
        data = [self._embedding(body, index, text) for index, text in enumerate(texts)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return reply(200, {"object": "list", "model": call.model, "data": data, "usage": usage})

    async def _stream(
        self,
        request: web.Request,
        call: Call,
        options: Any,
        answer: _Answer,
        settle: Callable[[int], None],
    ) -> web.StreamResponse:
        with_usage = isinstance(options, dict) and options.get("include_usage")
        head = answer.head | {"object": "chat.completion.chunk"}
        head |= {"usage": None} if with_usage else {}
        seconds = self._generation(answer.length)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})

        async def send(data: str) -> None:
            # A client that hangs up does not stop the generation, and pays for all of it.
            with suppress(ConnectionError):
                await response.prepare(request)
                await response.write(f"data: {data}\n\n".encode())

        async def send_piece(tokens: int, last: bool = False) -> None:
            await send(json.dumps({**head, "choices": answer.choices("delta", tokens, last)}))

        await self._depart(call, response)
        await send_piece(0)
        for part in range(CHUNKS):
            await asyncio.sleep(seconds / CHUNKS)
            await send_piece((answer.length + part) // CHUNKS)
        settle(answer.usage["total_tokens"])
        await send_piece(0, last=True)
        if with_usage:
            await send(json.dumps({**head, "choices": [], "usage": answer.usage}))
        await send("[DONE]")
        return response


def read_chat(body: dict[str, Any]) -> tuple[list[str], int, int]:
    """The prompt's text (messages and tools, no attachments), the ceiling, and `n`."""
    tools = body.get("tools") or []
    if len(tools) > MAX_TOOLS:
        raise ValueError(f"more than {MAX_TOOLS} tools")
    texts = []
    for message in body["messages"]:
        content = message.get("content") or ""
        texts += [content] if isinstance(content, str) else [p.get("text", "") for p in content]
        texts += map(json.dumps, message.get("tool_calls") or [])
    ceiling = next((body[name] for name in CEILINGS if body.get(name) is not None), DEFAULT_CEILING)
    n = 1 if body.get("n") is None else body["n"]
    if not all(isinstance(number, int) and number > 0 for number in (ceiling, n)):
        raise ValueError("max_tokens and n must be positive integers")
    return ["".join([*texts, *map(json.dumps, tools)])], ceiling, n
