"""What fitting `max_tokens` gains and what it repeats, for several kinds of answer."""

import math
import random
from functools import partial

from aiosluice import MemoryStore, Session, providers
from aiosluice.testing import Userbot

from .common import CHAT, chat, installed, table
from .load import Lost, document, keep_busy, network
from .quota import in_virtual_time

MEDIANS = {  # from a call's number and a random draw
    "Median 100 tokens": lambda number, draw: 100,
    "50, and one in ten 1,500": lambda number, draw: 1500 if draw < 0.1 else 50,
    "80, and one in fifty 3,000": lambda number, draw: 3000 if draw < 0.02 else 80,
    "60, then 600 from call 300": lambda number, draw: 60 if number < 300 else 600,
    "900, then 60 from call 100": lambda number, draw: 900 if number < 100 else 60,
    "100, then 3,000 from call 300": lambda number, draw: 100 if number < 300 else 3000,
}


def length(median, prompt):
    draw = random.Random(prompt)
    return math.ceil(median(int(prompt.split()[0]), draw.random()) * draw.lognormvariate(0, 0.3))


async def play(median, fit, windows, options):
    async def call(number):
        reply = await document(api.post(CHAT, json=chat(options.prompt_chars, number)))
        if reply["choices"][0]["finish_reason"] != "stop":
            raise Lost
        return reply["usage"]["total_tokens"]

    limits = options.requests, options.tokens
    provider = providers.userbot(*limits, options.per, fit_max_tokens=fit)
    async with (
        Userbot(*limits, answer=partial(length, median), **network(options)) as server,
        Session(provider, server.url, store=MemoryStore()) as api,
    ):
        tally = await keep_busy(call, options.callers, windows * options.per)
        repeated = (await api.status()).repeated_tokens
    faults = server.statuses[429] + tally["lost"]
    return tally["done"], f"{repeated / max(1, repeated + tally['used']):.1%}", faults


def run(options):
    if not installed("looptime"):
        yield "This section is left out: looptime is not installed."
        return
    short, long = options.windows, 5 * options.windows
    rows = []
    for name, median in MEDIANS.items():
        plain, early, late = (
            in_virtual_time(play(median, fit, windows, options))
            for fit, windows in [(False, long), (True, short), (True, long)]
        )
        rows.append((name, f"{plain[0]:,}", f"{late[0]:,}", early[1], late[1], early[2] + late[2]))
    header = "Answers", "Calls, not fitted", "Calls, fitted", f"Repeated in {short} windows"
    yield table((*header, f"Repeated in {long}", "429s, cut or lost"), rows)
