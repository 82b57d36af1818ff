"""How much of several quotas a pool uses, beside LiteLLM's Router."""

import asyncio
import logging
import os
import time
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial

from aiohttp import web

from aiosluice import MemoryStore, Pool, Session, Target, providers
from aiosluice.testing import Userbot

from .common import CHAT, chat, child, installed, table
from .load import Lost, default_retry, keep_busy, network, pace
from .quota import in_virtual_time

SIZES = 1, 0.5, 0.25  # of the chat API's limits, for each target
DOWNLOADS = (  # what LiteLLM would otherwise fetch
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)
ROUTERS = {  # its strategy, and whether it checks the limits before a call
    "LiteLLM Router, simple-shuffle": ("simple-shuffle", False),
    "LiteLLM Router, simple-shuffle, limits enforced": ("simple-shuffle", True),
    "LiteLLM Router, usage-based-routing-v2": ("usage-based-routing-v2", False),
}


class Unsteady(Userbot):
    """It answers 503 while `down`."""

    down = False

    async def _respond(self, request, call, body):
        if self.down:
            return web.Response(status=503)
        return await super()._respond(request, call, body)


def limits(options, size):
    return max(1, int(options.requests * size)), int(options.tokens * size)


def body(options, number):
    return chat(options.prompt_chars, number, max_tokens=options.max_tokens)


@asynccontextmanager
async def ours(options, urls):
    async with AsyncExitStack() as stack:
        store, targets = MemoryStore(), []
        for url, size in zip(urls, SIZES, strict=True):
            provider = providers.userbot(*limits(options, size), options.per)
            session = Session(provider, url, store=store, retry=default_retry(options))
            targets.append(Target(await stack.enter_async_context(session), model="m"))
        pool = Pool(*targets)

        async def call(number):
            return (await pool.fetch(CHAT, json=body(options, number)))["usage"]["total_tokens"]

        yield call


@asynccontextmanager
async def router(strategy, enforce, options, urls):
    os.environ.update({f"LITELLM_LOCAL_{name}": "True" for name in DOWNLOADS})
    os.environ.update(LITELLM_MODE="PRODUCTION", HF_HUB_OFFLINE="1")  # no .env, no tokenizer
    import litellm

    litellm.telemetry, litellm.suppress_debug_info = False, True
    for name in "LiteLLM", "LiteLLM Router":
        logging.getLogger(name).setLevel(logging.CRITICAL)
    deployments = []
    for url, size in zip(urls, SIZES, strict=True):
        rpm, tpm = limits(options, size)
        where = {"model": "openai/m", "api_base": f"{url}/v1", "api_key": "key"}
        deployments.append({"model_name": "m", "litellm_params": {**where, "rpm": rpm, "tpm": tpm}})
    checks = ["enforce_model_rate_limits"] if enforce else None
    routed = litellm.Router(
        deployments, routing_strategy=strategy, num_retries=4, optional_pre_call_checks=checks
    )

    async def call(number):
        try:
            return (await routed.acompletion(**body(options, number))).usage.total_tokens
        except Exception as error:
            await asyncio.sleep(pace(options))  # as a caller would, before its next call
            raise Lost from error

    yield call


@asynccontextmanager
async def simulators(options):
    async with AsyncExitStack() as stack:
        made = (Unsteady(*limits(options, size), **network(options)) for size in SIZES)
        yield [await stack.enter_async_context(server) for server in made]


def refusals(servers):
    return sum(server.statuses[429] for server in servers)


async def ten_windows(options, down):
    """A row. The target `down` fails from the middle of the fifth window, for two windows."""

    async def outage():
        await asyncio.sleep(4.5 * options.per)
        servers[down].down = True
        await asyncio.sleep(2 * options.per)
        servers[down].down = False

    async with simulators(options) as servers, ours(options, [s.url for s in servers]) as call:
        work = [keep_busy(call, options.callers, 10 * options.per)]
        tally, *_ = await asyncio.gather(*work, *([] if down is None else [outage()]))
    available = options.tokens * (10 * sum(SIZES) - (0 if down is None else 2 * SIZES[down]))
    return (
        f"{tally['done']:,}",
        f"{tally['used'] / available:.1%}",
        refusals(servers),
        tally["lost"],
    )


def serve(pipe, options):
    async def main():
        async with simulators(options) as servers:
            pipe.send([server.url for server in servers])
            await asyncio.to_thread(pipe.recv)
            pipe.send(refusals(servers))

    asyncio.run(main())


def race(pipe, name, options, urls):
    """The servers are in another process, so that the CPU time is the client's."""

    async def main():
        contender = partial(router, *ROUTERS[name]) if name in ROUTERS else ours
        async with contender(options, urls) as call:
            began = time.process_time()
            tally = await keep_busy(call, options.callers, options.windows * options.per)
            cpu = (time.process_time() - began) / max(1, tally["done"])
        share = tally["used"] / (options.tokens * sum(SIZES) * options.windows)
        pipe.send((f"{tally['done']:,}", f"{share:.1%}", tally["lost"], f"{cpu * 1e3:.2f}"))

    asyncio.run(main())


def run(options):
    if installed("looptime"):
        cases = {"All are up": None, "The largest is down for two": 0, "The smallest is": 2}
        rows = [
            (name, *in_virtual_time(ten_windows(options, down))) for name, down in cases.items()
        ]
        yield table(("Ten windows", "Calls", "Of the tokens available", "429s", "Lost"), rows)

    # The Router counts by the minute, whatever the window.
    names = ["aiosluice", *(ROUTERS if installed("litellm") and options.per == 60 else ())]
    with ExitStack() as stack:
        runs = [stack.enter_context(child(serve, options)) for _ in names]
        racers = [
            stack.enter_context(child(race, name, options, servers.recv()))
            for name, servers in zip(names, runs, strict=True)
        ]
        rows = []
        for name, servers, racer in zip(names, runs, racers, strict=True):
            done, share, lost, cpu = racer.recv()
            servers.send(None)
            rows.append((name, done, share, servers.recv(), lost, cpu))
    header = f"{options.windows} windows in real time", "Calls", "Of the tokens", "429s", "Lost"
    yield table((*header, "CPU ms a call"), rows)
