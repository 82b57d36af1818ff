"""What the simulators have in common: the socket, the clock, latency, the log and faults."""

import asyncio
import copy
import json
import math
import random
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from email.utils import formatdate
from typing import Any, ClassVar, Self, TypedDict

from aiohttp import web

from .ledger import Ledger

Latency = float | tuple[float, float]


class Options(TypedDict, total=False):
    port: int
    latency: Latency
    seed: int


@dataclass(slots=True)
class Call:
    """One request as the server saw it.

    `at` is the loop's time on arrival, and `status` is 0 until the reply begins. `tokens` is what
    the call counts for: its reservation at first, then its real usage; 0 if it was refused.
    """

    at: float
    method: str
    path: str
    key: str | None = field(repr=False)
    model: str | None = None
    status: int = 0
    tokens: int = 0


class Simulator:
    """A server on 127.0.0.1, running inside `async with`.

    `per` is the length of its minute in seconds. `latency` is the delay each way, in seconds or as
    a (low, high) range; a request is counted after the inbound delay. `seed` fixes every random
    choice. A key is the bearer value of `Authorization`; any is accepted, and so is none.
    """

    url: str
    _per_model: ClassVar[bool] = False
    _fixed_period: ClassVar[bool] = False

    def __init__(
        self, requests: int, per: float, *, port: int = 0, latency: Latency = 0, seed: int = 0
    ) -> None:
        require_positive(requests=requests, per=per)
        self._latency = (latency, latency) if isinstance(latency, int | float) else latency
        if not 0 <= self._latency[0] <= self._latency[1] < math.inf:
            raise ValueError(f"latency must be seconds or a (low, high) range, not {latency!r}")
        self.requests = requests
        self.per = per
        self.statuses: Counter[int] = Counter()
        self.log: list[Call] = []
        self._port = port
        self._seed = seed
        self._random = random.Random(seed)
        self._script: deque[tuple[int, Any, Mapping[str, str] | None]] = deque()
        self._ledgers: dict[str | None, Ledger] = {}
        # What a budget holds when it is first seen: the spending booked against all of them.
        self._unseen = Ledger(per, fixed=self._fixed_period)
        self._tasks: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        self._now = asyncio.get_running_loop().time
        # Starting on a whole second makes rounded headers the same in every virtual-time run.
        self._started, self._epoch = self._now(), math.ceil(time.time())
        app = web.Application(client_max_size=2**30)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, "127.0.0.1", self._port, backlog=4096).start()
        except BaseException:
            await self._runner.cleanup()
            raise
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._runner.cleanup()

    def script(
        self,
        status: int,
        body: Any = None,
        headers: Mapping[str, str] | None = None,
        times: int = 1,
    ) -> None:
        """Force the next `times` replies, after any already scripted. They spend no budget.

        A `str` or `bytes` body is sent as it is, and any other as JSON.
        """
        self._script.extend([(status, body, headers)] * times)

    def spend(
        self,
        requests: int = 0,
        tokens: int = 0,
        *,
        model: str | None = None,
        key: str | None = None,
    ) -> None:
        """Book another program's spending now, even past the limit. It is not logged.

        Userbot's budgets go by `model` and the others' by `key`. If that is left out, every
        budget is charged, including those not yet used.
        """
        scope = model if self._per_model else key
        everyone = [self._unseen, *self._ledgers.values()]
        for ledger in everyone if scope is None else [self._ledger(scope)]:
            ledger.book(self._now(), requests, tokens)

    async def _respond(self, request: web.Request, call: Call, body: Any) -> web.StreamResponse:
        """Count a call that has just arrived and answer it. `body` is its JSON, or None."""
        raise NotImplementedError

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        self._track(asyncio.current_task())
        try:
            body = json.loads(await request.read() or b"null")
        except (ValueError, RecursionError):
            body = None
        except ConnectionError:
            return web.Response(status=400)  # The upload was cut: nothing arrived.
        await self._travel()
        key = request.headers.get("Authorization", "").removeprefix("Bearer ") or None
        self.log.append(call := Call(self._now(), request.method, request.path, key))
        if isinstance(body, dict) and isinstance(body.get("model"), str):
            call.model = body["model"]
        response: web.StreamResponse
        if self._script:
            response = reply(*self._script.popleft())
        else:
            response = await self._respond(request, call, body)
        if not call.status:
            await self._depart(call, response)
        return response

    async def _depart(self, call: Call, response: web.StreamResponse) -> None:
        call.status = response.status
        self.statuses[call.status] += 1
        response.headers.setdefault("Date", formatdate(self._wall(self._now()), usegmt=True))
        await self._travel()

    async def _travel(self) -> None:
        if self._latency[1]:
            await asyncio.sleep(self._random.uniform(*self._latency))

    def _track(self, task: asyncio.Task[Any] | None) -> None:
        """Have a task cancelled on exit. Handlers outlive their clients, as real work does."""
        assert task is not None
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _ledger(self, scope: str | None) -> Ledger:
        if scope not in self._ledgers:
            self._ledgers[scope] = copy.deepcopy(self._unseen)
        self._ledgers[scope].expire(self._now())
        return self._ledgers[scope]

    def _wall(self, at: float) -> float:
        return self._epoch + (at - self._started)

    def _count(self, call: Call) -> tuple[bool, dict[str, str]]:
        """Count a request if its key has room: whether it had, and the headers that say so."""
        ledger = self._ledger(call.key)
        if admitted := ledger.requests < self.requests:
            ledger.book(call.at)
        frees_at = ledger.frees_at(self.requests)
        headers = {
            "X-RateLimit-Limit": str(self.requests),
            "X-RateLimit-Remaining": str(max(0, self.requests - ledger.requests)),
            "X-RateLimit-Reset": str(math.ceil(self._wall(frees_at))),
        }
        return admitted, headers if admitted else headers | retry_after(frees_at - call.at)


def reply(status: int, body: Any = None, headers: Mapping[str, str] | None = None) -> web.Response:
    if body is None or isinstance(body, str | bytes):
        return web.Response(status=status, body=body, headers=headers)
    response = web.Response(status=status, body=json.dumps(body).encode(), headers=headers)
    response.headers.setdefault("Content-Type", "application/json")
    return response


def retry_after(seconds: float) -> dict[str, str]:
    # Rounding to microseconds first keeps float noise from adding a whole second.
    return {"Retry-After": str(max(1, math.ceil(round(seconds, 6))))}


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be a positive number, not {value!r}")
