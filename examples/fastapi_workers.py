"""One budget for several uvicorn workers, in a SQLite file. Needs fastapi and uvicorn.

`app` is the service. `main` starts a simulator and two workers, and then plays the visitors.
For the real service, drop `per` and `margin`, set the three variables, and run uvicorn yourself.
"""

import asyncio
import math
import os
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import ClientSession, TCPConnector
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from aiosluice import Session, WaitTooLong, providers
from aiosluice.testing import Userbot

MINUTE = 0.5  # seconds
MARGIN = 0.25  # for a request's way to the server: the default is too fine for so short a minute
REQUESTS = 20  # a minute, for all the workers together
WORKERS = 2


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict]:
    async with Session(
        providers.userbot(requests=REQUESTS, per=MINUTE),
        os.environ["USERBOT_URL"],
        api_key=os.environ["USERBOT_KEY"],
        store=os.environ["BUDGET_STORE"],  # sqlite:///... on one machine, redis://... on several
        margin=MARGIN,
    ) as api:
        yield {"api": api}


app = FastAPI(lifespan=lifespan)


@app.exception_handler(WaitTooLong)
async def busy(request: Request, error: WaitTooLong) -> JSONResponse:
    headers = {"Retry-After": str(math.ceil(error.retry_after))}
    return JSONResponse({"detail": "Busy"}, 503, headers)


@app.post("/ask")
async def ask(request: Request, text: str) -> dict:
    body = {"model": "small", "messages": [{"role": "user", "content": text}], "max_tokens": 200}
    async with request.state.api.post(
        "/v1/chat/completions", json=body, max_wait=10, raise_for_status=True
    ) as response:
        reply = await response.json()
    return {"answer": reply["choices"][0]["message"]["content"], "worker": os.getpid()}


async def visit(url: str) -> Counter[int]:
    """Ask until the limit has been met and every worker has answered."""

    async def one() -> int:
        async with http.post(url, params={"text": "Are you open on Sunday?"}) as response:
            return (await response.json())["worker"]

    answers: Counter[int] = Counter()
    connector = TCPConnector(force_close=True)  # a new connection may reach another worker
    async with ClientSession(connector=connector, raise_for_status=True) as http:
        while len(answers) < WORKERS or answers.total() < 2 * REQUESTS:
            answers.update(await asyncio.gather(*(one() for _ in range(10))))
    return answers


async def main() -> None:
    here = Path(__file__)
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as port:
        async with Userbot(requests=REQUESTS, per=MINUTE) as server:
            settings = {
                "USERBOT_URL": server.url,
                "USERBOT_KEY": "demo",
                "BUDGET_STORE": f"sqlite:///{folder}/budgets.db",
            }
            uvicorn = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "uvicorn", f"{here.stem}:app", f"--app-dir={here.parent}"),
                *(f"--workers={WORKERS}", f"--fd={port.fileno()}", "--log-level=warning"),
                pass_fds=[port.fileno()],
                env=os.environ | settings,
            )
            try:
                async with asyncio.timeout(60):
                    answers = await visit(f"http://127.0.0.1:{port.getsockname()[1]}/ask")
            finally:
                uvicorn.terminate()
                await uvicorn.wait()

    shares = " + ".join(map(str, answers.values()))
    print(f"{len(answers)} workers answered {shares} questions, at {REQUESTS} a minute in all")
    print(f"429s from the server: {server.statuses[429]}")


if __name__ == "__main__":
    asyncio.run(main())
