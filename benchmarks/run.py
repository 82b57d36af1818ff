"""`aiosluice run` on tables: packing, small edits, large inputs and a refusal. Unix only."""

import asyncio
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import xlsxwriter
from aiohttp import web

from aiosluice.testing import Userbot

from .common import child, scaled, table

MESSAGE = {"role": "assistant", "content": "positive"}
ANSWER = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "model": "m",
    "choices": [{"index": 0, "message": MESSAGE, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 50, "completion_tokens": 2, "total_tokens": 52},
}
OUT_OF_REACH = ["--requests", str(10**9), "--tokens", str(10**12)]
WORDS = ["caffè", "moka", "cavo", "corto", "ottimo", "rotto", "consegna", "prezzo", "non", "è"]
INSTRUCTION = ("Label the review as positive or negative. " * 29)[:1200]  # 300 simulated tokens
MINUTE = 4  # seconds; the simulator's windows are this long, and its answers as much faster
SIZES = [
    ("csv", "csv", 100_000),
    ("xlsx", "xlsx", 100_000),
    ("csv", "csv", 1_000_000),
    ("csv", "xlsx", 1_000_000),
]


def reviews(count, seed=1):
    chance = random.Random(seed)
    yield ["id", "product", "stars", "text"]
    for row in range(count):
        text = " ".join(chance.choices(WORDS, k=chance.randint(8, 16)))
        yield [f"{row:07}", chance.choice(WORDS), chance.randint(1, 5), f"{text} ({row})."]


def edited(rows):
    for number, (*cells, text) in enumerate(rows):
        yield [*cells, f"{text}!" if number % 100 == 1 else text]


def write(path, rows):
    if path.suffix == ".csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(rows)
        return
    with xlsxwriter.Workbook(path, {"constant_memory": True}) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)


def command(source, output, url, *options):
    start = [sys.executable, "-m", "aiosluice", "run", str(source), "-o", str(output)]
    asking = ["--model", "m", "--prompt", "{text}", "--max-tokens", "20"]
    return [*start, "--provider", "userbot", "--base-url", url, *asking, *options]


def measure(command, expected=0):
    """Run a command to its end: seconds, CPU seconds and peak resident megabytes."""
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        said = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != expected:
        sys.exit(said)
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


async def labelled(folder, rows, pack):
    """Rows a minute, leaving out the first window's burst, and the 429s."""
    write(folder / "pack.csv", reviews(rows))
    async with Userbot(per=MINUTE, answer=lambda prompt: 2) as server:
        options = "--system", INSTRUCTION, "--per", str(MINUTE), "--pack", str(pack)
        arguments = command(folder / "pack.csv", folder / f"{pack}.csv", server.url, *options)
        await asyncio.to_thread(measure, arguments)
    times = [call.at - server.log[0].at for call in server.log if call.status == 200]
    windows = max(1, int(times[-1] // MINUTE) - 1)
    calls = sum(MINUTE <= at < MINUTE * (windows + 1) for at in times) or len(times)
    return calls * pack / windows, server.statuses[429]


def serve(pipe):
    """Answers at once. Each message on the pipe gets the number of calls since the last."""
    body, calls = json.dumps(ANSWER).encode(), [0]

    async def answer(request):
        await request.read()
        calls[0] += 1
        return web.Response(body=body, content_type="application/json")

    def report():
        while pipe.recv():
            pipe.send(calls[0])
            calls[0] = 0

    async def forever():
        server = web.Server(answer, access_log=None)
        listener = await asyncio.get_running_loop().create_server(
            server, "127.0.0.1", 0, backlog=4096
        )
        pipe.send(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}")
        threading.Thread(target=report, daemon=True).start()
        await asyncio.Event().wait()

    asyncio.run(forever())


@contextmanager
def timer():
    """Give a function that runs the command, and gives a row of the table."""
    with child(serve) as pipe:
        url = pipe.recv()

        def timed(name, rows, source, output):
            seconds, cpu, megabytes = measure(command(source, output, url, *OUT_OF_REACH))
            pipe.send(True)
            figures = rows, pipe.recv(), seconds, cpu, rows / cpu, megabytes
            return [name, *(f"{figure:,.0f}" for figure in figures)]

        yield timed


def sizes(folder, options):
    with timer() as timed:
        for read, written, count in SIZES:
            rows = scaled(count, options)
            source, output = folder / f"{count}.{read}", folder / f"{count}-{read}.{written}"
            write(source, reviews(rows))
            yield timed(f"{read} to {written}", rows, source, output)
            if read == written:
                write(source, edited(reviews(rows)))
                yield timed("again, with 1% edited", rows, source, output)


def refusal(folder, megabytes):
    path = folder / "large.xlsx"
    with ZipFile(path, "w", ZIP_DEFLATED) as archive, archive.open("xl/workbook.xml", "w") as part:
        part.writelines(b" " * 1_000_000 for _ in range(megabytes))
    _, cpu, peak = measure(command(path, folder / "no.csv", "http://127.0.0.1", "--dry-run"), 2)
    return (
        f"A workbook that unpacks to {megabytes:,} MB is refused in {cpu:.1f} CPU seconds "
        f"and {peak:.0f} MB."
    )


def run(options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rates = {
            pack: asyncio.run(labelled(folder, scaled(rows, options), pack))
            for pack, rows in ((1, 1000), (10, 5000))
        }
        yield table(
            ["`--pack`", "Rows a minute", "Gain", "429s"],
            [[p, f"{r:,.0f}", f"{r / rates[1][0]:.1f}x", n] for p, (r, n) in rates.items()],
        )
        header = ["Run", "Rows", "Calls", "Seconds", "CPU seconds", "Rows a CPU second", "Peak MB"]
        yield table(header, list(sizes(folder, options)))
        yield refusal(folder, max(260, scaled(1000, options)))
