import asyncio
import csv
import json
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from anyio.from_thread import start_blocking_portal
from click.testing import CliRunner

from aiosluice.cli import cli


@pytest.fixture
def serve():
    """Run servers on another thread, since the command runs a loop of its own."""
    with start_blocking_portal() as portal, ExitStack() as stack:
        yield lambda server: stack.enter_context(portal.wrap_async_context_manager(server))


class Desk:
    """A folder, the command, and a chat server that answers a prompt with it in capitals."""

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.url = None
        self.bodies = []
        self.answer = str.upper
        self.packed = json.dumps  # from a packed call's answers, by id, to the reply's text
        self.reply = self.chat  # from a body to a document, a response, or None to hang

    def chat(self, body):
        """A character counts as a token."""
        prompt = body["messages"][-1]["content"]
        if prompt.startswith('{"r1"'):
            text = self.packed({id: self.answer(one) for id, one in json.loads(prompt).items()})
        else:
            text = self.answer(prompt)
        kept = text[: body.get("max_tokens")]
        choice = {
            "message": {"content": kept},
            "finish_reason": "stop" if kept == text else "length",
        }
        return {"choices": [choice], "usage": {"total_tokens": 9}}

    async def handle(self, request):
        self.bodies.append(body := await request.json())
        if (reply := self.reply(body)) is None:
            await asyncio.sleep(60)
        return reply if isinstance(reply, web.Response) else web.json_response(reply)

    def asked(self):
        """The prompts since the last time, in alphabetical order."""
        bodies, self.bodies = self.bodies, []
        return sorted(body["messages"][-1]["content"] for body in bodies)

    def write(self, name, text, encoding="utf-8"):
        (self.folder / name).write_bytes(text.encode(encoding))

    def texts(self, *texts):
        with (self.folder / "in.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["text"], *([text] for text in texts)])

    def jsonl(self, *rows):
        self.write("in.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def arguments(self, options, source, output):
        table = [] if "json" in source else ["--model", "m", "--prompt", "{text}"]
        files = [str(self.folder / source), "-o", str(self.folder / output)]
        return ["run", *files, "--base-url", self.url, "--requests", "100000", *table, *options]

    def run(self, *options, source="in.csv", output="out.jsonl", status=0):
        arguments = self.arguments(options, source, output)
        result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    def start(self, *options, source="in.csv", output="out.jsonl", **settings):
        command = [sys.executable, "-m", "aiosluice", *self.arguments(options, source, output)]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **settings)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def wait_until(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.002)

    def lines(self, name="out.jsonl"):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def answers(self, name="out.jsonl"):
        """By id, each row's answer or its error's code. No id is there twice."""
        lines = self.lines(name)
        assert len({line["custom_id"] for line in lines}) == len(lines)
        return {
            line["custom_id"]: line["error"]["code"]
            if line["error"]
            else line["response"]["body"]["choices"][0]["message"]["content"]
            for line in lines
        }

    def table(self, name="out.csv", separator=",", encoding="utf-8-sig"):
        with (self.folder / name).open(encoding=encoding, newline="") as file:
            return list(csv.reader(file, delimiter=separator))


@pytest.fixture
def desk(tmp_path, serve):
    with ExitStack() as stack:
        desk = Desk(tmp_path, stack)
        desk.url = f"http://127.0.0.1:{serve(RawTestServer(desk.handle)).port}"
        yield desk
