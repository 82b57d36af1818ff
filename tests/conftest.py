import asyncio
import os
import shutil
import socket
import subprocess
import time
from contextlib import closing, suppress

import pytest
import redis
from hypothesis import HealthCheck, settings

from aiosluice import MemoryStore

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


class RedisServer:
    """A real server on a free loopback port, which keeps nothing on disk."""

    def __init__(self, folder, *options):
        if not shutil.which("redis-server"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not installed")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--save", "", "--dir", str(folder), *options]
        self.start()

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        for _ in range(1000):
            try:
                socket.create_connection(("127.0.0.1", self.port)).close()
                return
            except OSError:
                time.sleep(0.01)
        pytest.fail("redis-server did not start")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def client(self):
        return redis.Redis(port=self.port, host="127.0.0.1", decode_responses=True)


@pytest.fixture
def start_redis(tmp_path):
    servers = []
    yield lambda *options: servers.append(RedisServer(tmp_path, *options)) or servers[-1]
    for server in servers:
        server.stop()


@pytest.fixture
def redis_server(start_redis):
    return start_redis()


class Relay:
    """An address that leads each new connection to the port `target`, and can delay replies."""

    def __init__(self, target):
        self.target = target
        self.delay = lambda reply: 0
        self.tasks = []

    def accept(self, *client):
        self.tasks.append(asyncio.create_task(self._relay(*client)))

    async def _relay(self, client_in, client_out):
        async def pipe(source, sink):
            with suppress(ConnectionError), closing(sink):
                while data := await source.read(65_536):
                    await asyncio.sleep(self.delay(data) if sink is client_out else 0)
                    sink.write(data)

        server_in, server_out = await asyncio.open_connection("127.0.0.1", self.target)
        await asyncio.gather(pipe(client_in, server_out), pipe(server_in, client_out))


@pytest.fixture
async def relay(redis_server):
    relay = Relay(redis_server.port)
    async with await asyncio.start_server(relay.accept, "127.0.0.1", 0) as server:
        relay.port = server.sockets[0].getsockname()[1]
        relay.url = f"redis://127.0.0.1:{relay.port}"
        yield relay
        for task in relay.tasks:
            task.cancel()
        await asyncio.gather(*relay.tasks, return_exceptions=True)


@pytest.fixture(params=["sqlite", "redis"])
def store_url(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return f"sqlite:///{tmp_path}/budgets.db"


@pytest.fixture(params=["memory", "sqlite", "redis"])
def worker(request, tmp_path):
    """Each call gives the store as another process would have it. Memory has only one."""
    from aiosluice.stores.redis import RedisStore
    from aiosluice.stores.sqlite import SQLiteStore

    if request.param == "memory":
        store = MemoryStore()
        return lambda **options: store
    if request.param == "sqlite":
        return lambda **options: SQLiteStore(tmp_path / "budgets.db", **options)
    url = request.getfixturevalue("redis_server").url
    return lambda **options: RedisStore(url, **options)
