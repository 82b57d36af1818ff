"""Time and peak memory of `aiosluice run` against a loopback server with no limits. Unix only.

python benchmarks/bulk_run.py 100000 1000000
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from aiohttp import web

MESSAGE = {"role": "assistant", "content": "positive"}
ANSWER = {
    "id": "chatcmpl-1",
    "object": "chat.completion",
    "model": "m",
    "choices": [{"index": 0, "message": MESSAGE, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 50, "completion_tokens": 2, "total_tokens": 52},
}
OUT_OF_REACH = ["--requests", str(10**9), "--tokens", str(10**12)]


def serve(listener: socket.socket) -> None:
    body = json.dumps(ANSWER).encode()

    async def answer(request: web.BaseRequest) -> web.Response:
        await request.read()
        return web.Response(body=body, content_type="application/json")

    async def forever() -> None:
        server = web.Server(answer, access_log=None)
        await asyncio.get_running_loop().create_server(server, sock=listener, backlog=4096)
        await asyncio.Event().wait()

    asyncio.run(forever())


def write_input(path: Path, rows: int) -> None:
    with path.open("w") as file:
        for row in range(rows):
            text = f"Classify review {row}: " + "good coffee, short cable. " * 7
            body = {"model": "m", "messages": [{"role": "user", "content": text}], "max_tokens": 20}
            call = {"custom_id": f"review-{row}", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(call), file=file)


def measure(command: list[str], expected: int = 0) -> tuple[float, float, float]:
    """Run a command to its end: seconds, CPU seconds and peak resident megabytes."""
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        said = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) != expected:
        sys.exit(said)
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[100_000, 1_000_000])
    sizes = parser.parse_args().rows
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    multiprocessing.Process(target=serve, args=(listener,), daemon=True).start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    print(
        "| Rows | Seconds | Rows a second | CPU µs a row | Peak MB | Seconds to resume when done |"
    )
    print("|---|---|---|---|---|---|")
    for rows in sizes:
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            write_input(source, rows)
            command = [sys.executable, "-m", "aiosluice", "run", str(source), "-o", str(output)]
            command += ["--provider", "userbot", "--base-url", url, *OUT_OF_REACH]
            seconds, cpu, megabytes = measure(command)
            resume, _, resume_megabytes = measure(command)
            with output.open("rb") as file:
                assert sum(1 for _ in file) == rows
        print(
            f"| {rows:,} | {seconds:.1f} | {rows / seconds:,.0f} | {cpu / rows * 1e6:.0f} "
            f"| {max(megabytes, resume_megabytes):.0f} | {resume:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
