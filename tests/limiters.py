"""Models of the limiters that stand in front of APIs, and a load to put on them in virtual time."""

import asyncio
import random
from collections import deque
from dataclasses import dataclass, field
from math import ceil

import httpx2
from support import now

from aiosluice import MemoryStore, SluiceError
from aiosluice.httpx2 import Transport


@dataclass
class Model:
    """`wait(size)` takes a call, and gives 0 or the time until there is room for it."""

    limit: float
    per: float
    status: int = 429
    retry_after: bool = False
    active: int = 0  # calls being served

    @property
    def rate(self):
        return self.limit / self.per


@dataclass
class Bucket(Model):
    """As nginx's `limit_req` with `nodelay`."""

    burst: float = 0
    empty_at: float = 0

    def wait(self, size):
        over = self.empty_at - now() - self.burst / self.rate
        if over > 0:
            return over
        self.empty_at = max(self.empty_at, now()) + size / self.rate
        return 0


@dataclass
class Fixed(Model):
    offset: float = 0  # how much of the first window is over at the start
    window: int = 0
    count: float = 0

    def wait(self, size):
        window, into = divmod(now() + self.offset, self.per)
        if window != self.window:
            self.window, self.count = window, 0
        if self.count + size > self.limit:
            return self.per - into
        self.count += size
        return 0


@dataclass
class Sliding(Model):
    calls: deque = field(default_factory=deque)

    def wait(self, size):
        while self.calls and self.calls[0][0] <= now() - self.per:
            self.calls.popleft()
        if sum(size for _, size in self.calls) + size > self.limit:
            return self.calls[0][0] + self.per - now()
        self.calls.append((now(), size))
        return 0


@dataclass
class Weighted(Model):
    """As HAProxy's `http_req_rate`: the last period fades out, and refused calls count."""

    began: float | None = None
    last: int = 0
    count: int = 0

    def wait(self, size):
        if self.began is None or now() - self.began >= 2 * self.per:
            self.began, self.last, self.count = now(), 0, 0
        elif now() - self.began >= self.per:
            self.began, self.last, self.count = self.began + self.per, self.count, 0
        self.count += size
        fading = self.last * (1 - (now() - self.began) / self.per)
        return int(int(fading) + self.count > self.limit)


@dataclass
class Concurrent(Model):
    """`limit` calls at once, each of about `per` seconds."""

    def wait(self, size):
        return int(self.active >= self.limit)


@dataclass
class Flaky(Model):
    """It refuses a share of calls, whatever their pace."""

    share: float = 0
    chance: random.Random = field(default_factory=lambda: random.Random(1))

    def wait(self, size):
        return int(self.chance.random() < self.share)


class Load:
    """Callers that send one call after another to a model. `log` has each send's time and size."""

    def __init__(self, model, *, way=0.001, jitter=0.0005, service=0.0, seed=0):
        self.model, self.accepted, self.refused, self.lost = model, [], [], 0
        self._way, self._jitter, self._service = way, jitter, service
        self._chance = random.Random(seed)
        random.seed(seed)

    def client(self, provider, store=None, **options):
        self.transport = Transport(
            provider,
            transport=httpx2.MockTransport(self.answer),
            store=store or MemoryStore(),
            **options,
        )
        return httpx2.AsyncClient(transport=self.transport, base_url="http://127.0.0.1")

    async def answer(self, request):
        model, size = self.model, int(request.url.params.get("size", 1))
        await self._travel()
        wait = model.wait(size)
        (self.refused if wait else self.accepted).append((now(), size))
        if not wait and self._service:
            model.active += 1
            await asyncio.sleep(self._service * self._chance.uniform(0.5, 1.5))
            model.active -= 1
        await self._travel()
        if wait:
            headers = {"Retry-After": str(ceil(wait))} if model.retry_after else {}
            return httpx2.Response(model.status, headers=headers)
        return httpx2.Response(200, json={"usage": {"prompt_tokens": size, "total_tokens": size}})

    async def _travel(self):
        await asyncio.sleep(self._way + self._jitter * self._chance.random())

    async def keep_busy(self, client, seconds, callers=50, send=lambda client: client.get("/")):
        async def caller():
            while True:
                try:
                    self.lost += (await send(client)).status_code != 200
                except SluiceError:
                    self.lost += 1

        tasks = [asyncio.create_task(caller()) for _ in range(callers)]
        done, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for task in done:
            task.result()

    def share(self, since=0):
        """Of the model's limit."""
        done = sum(size for at, size in self.accepted if at >= since)
        return done / (self.model.rate * (now() - since))

    def refused_share(self, since):
        refused, accepted = (
            sum(at >= since for at, _ in log) for log in (self.refused, self.accepted)
        )
        return refused / max(1, refused + accepted)
