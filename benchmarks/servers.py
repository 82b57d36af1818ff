"""Limiters that stand in front of ordinary APIs, each started on a loopback port of its own.

The tests use these too. Each is an async context manager that gives a `Running`.
"""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import asynccontextmanager
from math import ceil
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

# `return` would answer before `limit_req` has run, so the reply is nginx's built-in image.
NGINX = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr crit;
events {{ worker_connections 512; }}
http {{
    client_body_temp_path tmp;
    proxy_temp_path tmp;
    fastcgi_temp_path tmp;
    uwsgi_temp_path tmp;
    scgi_temp_path tmp;
    log_format answers '$msec $status';
    access_log answers.log answers;
    limit_req_zone $binary_remote_addr zone=api:1m rate={per_minute}r/m;
    server {{
        listen 127.0.0.1:{port};
        location / {{ {rule} empty_gif; }}
    }}
}}
"""

HAPROXY = """
global
    nbthread 1
    maxconn 400
    log stdout format raw local0
frontend api
    mode http
    bind 127.0.0.1:{port}
    timeout client 5m
    log global
    option dontlognull
    log-format "%[date(0,ms)]e-3 %ST"
    stick-table type ip size 10 expire 1h store http_req_rate({millis}ms)
    http-request track-sc0 src
    http-request return status 429 if {{ sc_http_req_rate(0) gt {limit} }}
    http-request return status 200
"""


class Answer(NamedTuple):
    at: float  # by `time.time`
    status: int


class Running(NamedTuple):
    url: str
    answers: Callable[[], list[Answer]]  # so far, by the server's own record


def find(program):
    """Debian puts servers where an ordinary user's PATH does not lead."""
    return shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))


def nginx(limit, per, burst=0):
    """A leaky bucket. Without `burst` it has nginx's defaults, and refuses with 503."""
    rule = "limit_req zone=api;"
    if burst:
        rule = f"limit_req zone=api burst={burst} nodelay; limit_req_status 429;"
    arguments = ["-p", ".", "-c", "config"]
    return _program("nginx", arguments, NGINX, per_minute=round(limit * 60 / per), rule=rule)


def haproxy(limit, per):
    """An approximate sliding window, which counts the requests that it refuses."""
    arguments = ["-db", "-f", "config"]
    return _program("haproxy", arguments, HAPROXY, limit=limit, millis=round(per * 1000))


def fixed_window(limit, per):
    """Its windows follow on from the first request. It sends no header."""
    origin = window = None
    count = 0

    def answer(now):
        nonlocal origin, window, count
        origin = origin or now
        current = (now - origin) // per
        window, count = current, count + 1 if current == window else 1
        return web.Response(status=200 if count <= limit else 429)

    return _in_process(answer)


def sliding_window(limit, per):
    """Its only header is a refusal's `Retry-After`, rounded up to a whole second."""
    accepted = deque(maxlen=limit)

    def answer(now):
        if len(accepted) == limit and (wait := accepted[0] + per - now) > 0:
            return web.Response(status=429, headers={"Retry-After": str(ceil(wait))})
        accepted.append(now)
        return web.Response()

    return _in_process(answer)


@asynccontextmanager
async def _in_process(answer):
    answers = []

    async def handle(request):
        response = answer(time.monotonic())
        answers.append(Answer(time.time(), response.status))
        return response

    runner = web.ServerRunner(web.Server(handle, access_log=None), shutdown_timeout=0.01)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield Running(f"http://127.0.0.1:{runner.addresses[0][1]}", answers.copy)
    finally:
        await runner.cleanup()


@asynccontextmanager
async def _program(name, arguments, config, **settings):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "answers.log")

        def answers():
            lines = log.read_text().split("\n")[:-1]  # the last may be half written
            return [Answer(float(at), int(status)) for at, status in map(str.split, lines)]

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        Path(folder, "config").write_text(config.format(port=port, **settings))
        command = [find(name), *arguments]
        with log.open("a") as out, subprocess.Popen(command, cwd=folder, stdout=out) as process:
            try:
                await _listening(name, process, port)
                yield Running(f"http://127.0.0.1:{port}", answers)
            finally:
                process.kill()


async def _listening(name, process, port):
    async with asyncio.timeout(30):
        while process.poll() is None:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    return
            await asyncio.sleep(0.02)
    raise RuntimeError(f"{name} did not start")
