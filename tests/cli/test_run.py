"""`aiosluice run` against real servers: its output, resuming, and being stopped."""

import asyncio
import json
import os
import random
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from click.testing import CliRunner

from aiosluice.cli import cli
from aiosluice.testing import Userbot

EXAMPLES = Path(__file__).parents[2] / "examples"
KEY = "sk-test-0123456789"
LIMIT = "--requests", "100000"
unix = pytest.mark.skipif(sys.platform == "win32", reason="needs Unix signals and terminals")


class Job:
    """An input, an output, and a server that echoes each row and counts what it answers."""

    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.journal = folder / "out.jsonl.journal"
        self.seen = Counter()  # arrivals, by row
        self.replies = {}  # by row: (status, body), "drop" or "hang"; used once
        self.open = threading.Event()  # while clear, answers are held back
        self.open.set()
        self.delay = lambda: 0
        self.url = None

    async def handle(self, request):
        row = (await request.json())["n"]
        self.seen[row] += 1
        self.headers = request.headers
        await asyncio.sleep(self.delay())
        while not self.open.is_set():
            await asyncio.sleep(0.01)
        reply = self.replies.pop(row, (200, {"n": row}))
        if reply == "drop":
            request.transport.close()
        if reply in ("drop", "hang"):
            await asyncio.sleep(60)
        return web.json_response(reply[1], status=reply[0], headers={"x-request-id": f"q{row}"})

    def rows(self, count):
        self.input.write_text("".join(f'{{"n": {n}}}\n' for n in range(1, count + 1)))

    def arguments(self, options):
        paths = [str(self.input), "-o", str(self.output)]
        return ["run", *paths, "--base-url", self.url, "--path", "/echo", *LIMIT, *options]

    def run(self, *options):
        env = {"AIOSLUICE_API_KEY": KEY}
        return CliRunner().invoke(cli, self.arguments(options), env=env, catch_exceptions=False)

    def start(self, *options, **settings):
        command = [sys.executable, "-m", "aiosluice", *self.arguments(options)]
        settings = {"stderr": subprocess.PIPE, "text": True} | settings
        process = self.stack.enter_context(subprocess.Popen(command, **settings))
        self.stack.callback(process.kill)
        return process

    def wait_for(self, arrivals):
        deadline = time.monotonic() + 30
        while sum(self.seen.copy().values()) < arrivals:
            assert time.monotonic() < deadline
            time.sleep(0.001)

    def errors(self):
        """Each row's error code. Every row in the output is there once, with its own answer."""
        codes = {}
        for line in map(json.loads, self.output.read_text().splitlines()):
            row = int(line["custom_id"].removeprefix("row-"))
            assert row not in codes
            codes[row] = line["error"] and line["error"]["code"]
            assert line["error"] or line["response"]["body"]["n"] == row
        return codes


def saved(count):
    return dict.fromkeys(range(1, count + 1))


def once(count):
    return dict.fromkeys(range(1, count + 1), 1)


@pytest.fixture
def job(tmp_path, serve):
    job = Job(tmp_path)
    job.url = f"http://127.0.0.1:{serve(RawTestServer(job.handle)).port}"
    job.rows(5)
    with ExitStack() as job.stack:
        yield job


# The output, and resuming


def test_output_is_in_the_batch_format_and_a_second_run_sends_nothing(job):
    assert job.run("--concurrency", "1").exit_code == 0
    before = job.output.read_text()
    line = json.loads(before.splitlines()[0])
    assert line.pop("id").startswith("aiosluice-v2-")
    response = {"status_code": 200, "request_id": "q1", "body": {"n": 1}}
    assert line == {"custom_id": "row-1", "response": response, "error": None}
    assert job.headers["Authorization"] == f"Bearer {KEY}"
    again = job.run()
    assert (again.exit_code, job.seen, job.output.read_text()) == (0, once(5), before)
    assert "5 of 5 rows saved" in again.output


def test_auth_header(job):
    job.run("--auth-header", "X-Key")
    assert (job.headers["X-Key"], job.headers.get("Authorization")) == (KEY, None)


def test_refused_rows_are_sent_again_and_unknown_ones_only_on_request(job):
    job.replies = {1: (400, {"message": "bad \x1b[2J"}), 2: "drop", 3: "hang", 4: (504, {})}
    first = job.run("--timeout", "0.5")
    unknown = dict.fromkeys([2, 3, 4], "outcome_unknown")
    assert (first.exit_code, job.errors()) == (1, {1: "refused", **unknown, 5: None})
    assert "row-1: HTTP 400" in first.output

    second = job.run()
    assert (second.exit_code, job.errors()) == (1, saved(5) | unknown)
    assert job.seen == once(5) | {1: 2}
    for text in ("3 of unknown outcome", "--resend-unknown", "row-2: ", "row-3: ", "row-4: "):
        assert text in second.output

    assert job.run("--resend-unknown").exit_code == 0
    assert (job.errors(), job.seen) == (saved(5), {1: 2, 2: 2, 3: 2, 4: 2, 5: 1})


@pytest.mark.parametrize("cut", [1, 2, 60, None])
def test_a_torn_last_line_is_mended_without_sending_it_again(job, cut):
    job.run()
    whole = job.output.read_bytes()
    job.output.write_bytes(whole[: -(cut or len(whole.splitlines()[-1]) + 1)])
    assert job.run().exit_code == 0
    assert (job.output.read_bytes(), job.seen) == (whole, once(5))


def test_deleting_the_output_starts_over(job):
    job.run()
    job.output.unlink()
    job.rows(3)
    assert (job.run().exit_code, job.errors()) == (0, saved(3))


def newer_journal(job):
    with closing(sqlite3.connect(job.journal)) as db:
        db.execute("PRAGMA user_version = 3")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda job: job.input.write_text('{"n": 0}\n' * 5), "4 of the 4 rows"),
        (lambda job: job.journal.unlink(), "does not show it to be ours"),
        (lambda job: job.journal.write_text("Dear diary, " * 20), "not a database"),
        (lambda job: job.output.write_text('{"id": "theirs"}\n'), "Line 1 of"),
        (lambda job: job.output.write_text('{"no": "newline"}'), "Line 1 of"),
        (lambda job: job.output.write_text('{"id": "aiosluice-v3-a-1"}\n'), "format version 3"),
        (newer_journal, "format version 3"),
    ],
)
def test_what_is_not_this_runs_is_refused_and_left_alone(job, change, message):
    job.replies = {1: (400, {})}
    job.run()
    change(job)
    before = {path: path.read_bytes() for path in job.output.parent.iterdir()}
    result = job.run()
    assert (result.exit_code, job.seen) == (2, once(5))
    assert message in result.output
    assert {path: path.read_bytes() for path in job.output.parent.iterdir()} == before


def test_a_missing_folder_is_named(job):
    job.output = job.output / "out.jsonl"
    assert "is missing or read-only" in job.run().output


def test_a_bad_last_row_stops_the_first_from_being_sent(job):
    job.input.write_text('{"n": 1}\n{"n": \n')
    assert (job.run().exit_code, job.seen, job.output.exists()) == (2, {}, False)


# Stops


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, {"message": f"Wrong key {KEY}"}), "Check AIOSLUICE_API_KEY"),
        ((429, {"code": "budget_exceeded", "message": f"No credit on {KEY}"}), "Stopped: "),
    ],
)
def test_a_bad_key_or_a_spent_quota_stops_the_run_and_the_key_is_not_written(job, reply, message):
    job.replies = {3: reply}
    result = job.run("--provider", "userbot", "--concurrency", "1")
    assert (result.exit_code, job.errors()) == (1, {1: None, 2: None, 3: "refused"})
    assert message in result.output
    assert "2 not sent" in result.output
    assert KEY not in result.output
    assert not any(KEY.encode() in path.read_bytes() for path in job.output.parent.iterdir())
    assert job.run().exit_code == 0
    assert (job.errors(), job.seen) == (saved(5), once(5) | {3: 2})


def test_a_server_that_is_not_there_stops_the_run(job, monkeypatch):
    monkeypatch.setattr(sys.modules["aiosluice.cli.run.flights"], "PATIENCE", 0.5)
    url = job.url
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        job.url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        result = job.run()
    assert (result.exit_code, job.errors()) == (1, {})
    assert "Check --base-url" in result.output
    job.url = url
    assert (job.run().exit_code, job.errors()) == (0, saved(5))


def test_a_timeout_that_every_call_misses_stops_the_run(job):
    job.rows(300)
    job.replies = dict.fromkeys(range(1, 301), "hang")
    options = "--concurrency", "50", "--timeout", "0.2"
    assert "100 calls in a row" in job.run(*options).output
    assert 100 <= len(job.errors()) < 150


def test_a_nearly_full_disk_stops_the_run_while_answers_still_fit(job, monkeypatch):
    job.rows(50)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_000_000))
    result = job.run("--concurrency", "10")
    assert "nearly full" in result.output
    assert (result.exit_code, job.errors(), job.seen) == (1, saved(10), once(10))


@unix
def test_a_failed_write_stops_the_run_and_it_resumes(job):
    import resource

    job.rows(200)
    job.replies = {n: (200, {"n": n, "padding": "x" * 2000}) for n in range(1, 201)}
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))  # noqa: E731
    process = job.start("--concurrency", "4", preexec_fn=limit)
    said = process.communicate()[1]
    assert (process.returncode, "Traceback" in said) == (1, False)
    assert "Stopped: cannot write" in said
    assert job.run().exit_code == 0
    assert (job.errors(), job.seen) == (saved(200), once(200))


@unix
def test_interrupts_at_random_points_lose_nothing_and_send_nothing_twice(job):
    chance = random.Random(1)
    job.rows(1000)
    job.delay = lambda: chance.uniform(0, 0.05)
    for arrivals in sorted(chance.sample(range(1, 600), 4)):
        process = job.start("--concurrency", "20")
        job.wait_for(max(arrivals, len(job.seen) + 1))
        process.send_signal(signal.SIGINT if arrivals % 2 else signal.SIGTERM)
        assert "Stopped: interrupted" in process.communicate()[1]
        assert (process.returncode, job.errors()) == (1, dict.fromkeys(job.seen))
    assert job.run().exit_code == 0
    assert (job.errors(), job.seen) == (saved(1000), once(1000))


def test_kills_at_random_points_send_nothing_twice_and_name_what_is_unknown(job):
    chance = random.Random(2)
    job.rows(1000)
    job.delay = lambda: chance.uniform(0, 0.02)
    for arrivals in sorted(chance.sample(range(1, 700), 5)):
        process = job.start("--concurrency", "20")
        job.wait_for(max(arrivals, len(job.seen) + 1))
        process.kill()
        process.communicate()
    result = job.run()
    unknown = [row for row, code in job.errors().items() if code]
    assert (result.exit_code, len(job.errors()), max(job.seen.values())) == (1, 1000, 1)
    assert 0 < len(unknown) <= 5 * 20
    assert all(f"row-{row}: sent, but no answer was saved" in result.output for row in unknown)
    assert job.run("--resend-unknown").exit_code == 0
    assert job.errors() == saved(1000)
    assert {row for row, count in job.seen.items() if count > 1} <= set(unknown)


@unix
def test_an_interrupt_waits_for_calls_in_flight_but_not_for_the_line(job):
    job.open.clear()
    process = job.start("--requests", "2", "--per", "3600")
    job.wait_for(2)
    second = job.run()
    assert (second.exit_code, "Another run is writing" in second.output) == (2, True)
    process.stderr.close()  # as when Ctrl-C also ends the `tee` that reads it
    process.send_signal(signal.SIGINT)
    time.sleep(0.2)
    job.open.set()
    assert (process.wait(), job.errors(), job.seen) == (1, saved(2), once(2))
    assert (job.run().exit_code, job.seen) == (0, once(5))


@unix
def test_an_interrupt_during_the_check_ends_it_at_once(job):
    job.input = Path("/dev/stdin")
    process = job.start(stdin=subprocess.PIPE)
    process.stdin.write('{"n": 1}\n' * 20_000)  # more than a pipe holds, so it is being read
    process.stdin.flush()
    process.send_signal(signal.SIGINT)
    assert (process.wait(), job.seen, job.output.exists()) == (1, {}, False)


@unix
def test_a_second_interrupt_abandons_calls_in_flight(job):
    job.open.clear()
    process = job.start("--concurrency", "2")
    job.wait_for(2)
    process.send_signal(signal.SIGINT)
    assert "Saving the 2 calls in flight" in process.stderr.readline()
    time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert "row-2: abandoned in flight" in process.stderr.read()
    assert (process.wait(), job.errors()) == (1, {1: "outcome_unknown", 2: "outcome_unknown"})


# The display, and the examples


@unix
def test_a_terminal_shows_rows_limits_and_time_left(job):
    import pty

    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "200"}
    process = job.start("--requests", "2", "--per", "3600", stderr=theirs, env=env)
    os.close(theirs)
    shown = b""
    while b"2 of 5 rows, 0 failed, 0 x 429, time left 90 min" not in shown:
        shown += os.read(ours, 4096)
    process.terminate()
    while b"rows saved" not in shown:
        shown += os.read(ours, 4096)
    os.close(ours)
    assert b"2 of 2 requests" in shown
    assert b"\x1b[2KSaving the 0 calls" in shown  # on a cleared line of its own


def test_elsewhere_progress_is_plain_lines(job, monkeypatch):
    monkeypatch.setattr(sys.modules["aiosluice.cli.run.display"], "PLAIN_LINE", 0.05)
    output = job.run("--requests", "3", "--per", "0.5").output
    assert "3 of 5 rows, 0 failed, 0 x 429, time left" in output
    assert "\x1b" not in output


def run_example(server, output, name, *options):
    where = ["-o", str(output), "--provider", "userbot", "--base-url", server.url]
    return CliRunner().invoke(cli, ["run", str(EXAMPLES / name), *where, *options])


def test_the_examples_run_within_the_limits_and_cut_answers_are_counted(serve, tmp_path):
    lengths = lambda prompt: 30 if "Moka" in prompt else 10  # noqa: E731
    server = serve(Userbot(requests=4, per=0.5, answer=lengths))
    options = ["--requests", "4", "--per", "0.5", "--store", f"sqlite:///{tmp_path / 'budget.db'}"]
    assert run_example(server, tmp_path / "a", "requests.jsonl", *options).exit_code == 0
    options += ["--model", "demo", "--prompt", "{product}: {text}", "--max-tokens", "20"]
    result = run_example(server, tmp_path / "b", "reviews.csv", *options)
    assert (result.exit_code, server.statuses) == (0, {200: 13})
    assert "2 cut short (finish_reason = length)" in result.output


def test_fit_max_tokens_reserves_less_and_cuts_nothing(serve, tmp_path):
    server = serve(Userbot(per=1, answer=lambda prompt: 50))
    rows = tmp_path / "rows.csv"
    rows.write_text("text\n" + "".join(f"review {n}\n" for n in range(100)))
    options = ["--per", "1", "--model", "m", "--prompt", "{text}", "--fit-max-tokens"]
    result = run_example(server, tmp_path / "out", rows, *options)
    assert (result.exit_code, server.statuses) == (0, {200: 100})
    assert "cut short" not in result.output


def test_a_dropped_call_is_not_sent_again_even_where_the_preset_would(job):
    job.replies = {2: "drop"}
    job.run("--provider", "openai")
    assert (job.errors(), job.seen) == (saved(5) | {2: "outcome_unknown"}, once(5))


@unix
@pytest.mark.parametrize("stop", [signal.SIGTERM, 9])
def test_a_stop_between_attempts_remembers_that_one_may_have_run(job, stop):
    job.rows(1)
    job.replies = {1: (500, {})}
    process = job.start("--provider", "userbot", "--requests", "1", "--per", "3600")
    job.wait_for(1)
    time.sleep(0.2)
    process.send_signal(stop)
    process.communicate()
    assert (job.run().exit_code, job.errors(), job.seen) == (1, {1: "outcome_unknown"}, once(1))
