"""The `demo` and `simulate` commands."""

import asyncio
import io
import re
import signal
import socket
import subprocess
import sys

import aiohttp
import looptime
import pytest
from click.testing import CliRunner
from rich.console import Console

from aiosluice.cli.demo import compare, demo
from aiosluice.cli.simulate import simulate


def test_demo_prints_what_each_run_achieved(monkeypatch):
    with asyncio.Runner(loop_factory=looptime.new_event_loop) as runner:
        monkeypatch.setattr(asyncio, "run", runner.run)
        result = CliRunner().invoke(demo, catch_exceptions=False, env={"FORCE_COLOR": None})
    rows = re.findall(r"(\d+) +(\d+) +([\d,]+) +(\d+)%", result.output)
    plain, gated = ([int(cell.replace(",", "")) for cell in row] for row in rows)
    done, lost, refused, share = plain
    assert done + lost == 500
    assert refused >= 5 * lost > 0
    assert gated[:3] == [500, 0, 0]
    assert share < 95 <= gated[3] <= 100
    assert "aiosluice: 500 done, 0 lost, 0 x 429" in result.output.splitlines()
    assert "\x1b" not in result.output


@pytest.mark.looptime
async def test_demo_draws_bars_on_a_terminal(monkeypatch):
    monkeypatch.setattr(sys.modules[compare.__module__], "CALLS", 20)
    monkeypatch.setenv("TERM", "xterm")
    screen = io.StringIO()
    await compare(Console(file=screen, force_terminal=True, width=80))
    assert re.search(r"aiosluice .*━.* 20 done, 0 lost", screen.getvalue())


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
async def test_simulate_serves_until_stopped(stop):
    command = [sys.executable, "-m", "aiosluice", "simulate", "samsa", "--port=0", "--requests=2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            async with aiohttp.ClientSession(server.stdout.readline().strip()) as http:
                statuses = [(await http.get("/")).status for _ in range(3)]
            server.send_signal(stop)
            tally, _ = server.communicate(timeout=30)
        finally:
            server.kill()
    assert statuses == [200, 200, 429]
    assert (server.returncode, tally) == (0, "Replies: 3 in all, 2 x 200, 1 x 429\n")


def test_simulate_reports_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = CliRunner().invoke(simulate, ["userbot", f"--port={port}"])
    assert result.exit_code == 1
    assert f"Cannot listen on port {port}" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("samsa --tokens 5", "--tokens does not apply to samsa"),
        ("userbot --jobs 5", "--jobs does not apply to userbot"),
        ("backresto --per nan", "--per must be a positive number"),
        ("userbot-platform --requests 0", "--requests must be a positive number"),
        ("userbot --latency -1", "--latency must be seconds"),
    ],
)
def test_simulate_refuses_bad_options(arguments, message):
    result = CliRunner().invoke(simulate, arguments)
    assert result.exit_code == 2
    assert message in result.stderr
