"""Blocking callers in whole programs: Ctrl-C, forks and exit."""

import asyncio
import os
import sys
import textwrap

import pytest
from support import reply, serve, used

from aiosluice import Limiter, Rate, Slots

posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork and signals")

PRELUDE = """
import asyncio, atexit, logging, multiprocessing, os, signal, sys, threading, time, warnings
warnings.filterwarnings("ignore", ".*fork")
warnings.filterwarnings("ignore", "unclosed <socket")  # as with any sync client that is left open
logging.getLogger("asyncio").addFilter(lambda record: " took " not in record.msg)
logging.getLogger("aiosluice").addFilter(lambda record: "calls wait" not in record.getMessage())
signal.signal(signal.SIGINT, signal.default_int_handler)
from aiosluice import *
WHERE = sys.argv[1]

def interrupt_when(ready):
    def watch():
        while not ready():
            time.sleep(0.01)
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)
    threading.Thread(target=watch).start()
"""
SHARED = """
limiter = Limiter(Slots(1), Rate(1000, unit="tokens"), store=WHERE, name="n")

def call():
    with limiter.reserve(tokens=900) as permit:
        permit.settle(tokens=7)
"""


async def output(where, *parts):
    """The words that a program prints. It must end well, with no warning."""
    code = "".join(map(textwrap.dedent, (PRELUDE, *parts)))
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-X", "dev", "-c", code, where, stdout=pipe, stderr=pipe
    )
    try:
        out, errors = await asyncio.wait_for(process.communicate(), 60)
    finally:
        if process.returncode is None:
            process.kill()
    assert (process.returncode, errors.decode()) == (0, "")
    return out.decode().split()


@posix
@pytest.mark.parametrize("shared", [False, True])
async def test_ctrl_c_while_waiting_takes_nothing(shared, tmp_path):
    program = """
    limiter = Limiter(Slots(1), Rate(10), store=WHERE or None, name="n")
    with limiter:
        try:
            interrupt_when(lambda: True)
            with limiter:
                print("admitted")
        except KeyboardInterrupt:
            print("interrupted")
    with limiter.reserve(max_wait=10):
        status = asyncio.run(limiter.status())
        print(status.waiting, *sorted(int(row.used) for row in status.limits))
    """
    store = f"sqlite:///{tmp_path}/b.db" if shared else ""
    assert await output(store, program) == ["interrupted", "0", "1", "2"]


@posix
async def test_ctrl_c_at_any_step_of_admission_leaves_the_limiter_sound():
    program = """
    limiter = Limiter(Slots(1), Rate(10**6))

    def interrupted_at(step):
        def count(frame, event, _):
            nonlocal step
            if event == "call" and frame.f_globals["__name__"].startswith("aiosluice"):
                if (step := step - 1) == 0:
                    signal.raise_signal(signal.SIGINT)

        permit = limiter.reserve(max_wait=0)
        try:
            sys.setprofile(count)
            with permit:
                sys.setprofile(None)
        except KeyboardInterrupt:
            return True
        except WaitTooLong:
            pass
        finally:
            sys.setprofile(None)
        assert step > 0, "the interrupt was lost"

    def try_every_step():
        print(next(step for step in range(1, 9999) if not interrupted_at(step)) > 5)

    warnings.filterwarnings("ignore", ".*never awaited")
    with limiter:
        try_every_step()
    try_every_step()
    with limiter.reserve(max_wait=0):
        print(asyncio.run(limiter.status()).waiting)
    print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert await output("", program) == ["True", "True", "0", "True"]


@posix
@pytest.mark.parametrize("cache", ["None", "Cache()"])
@pytest.mark.parametrize("path", ["head", "body"])
async def test_ctrl_c_in_flight_frees_the_slot(cache, path):
    program = f"""
    import httpx2, aiosluice.httpx2
    admitted = []
    transport = aiosluice.httpx2.Transport(
        providers.openai(), limits=[Slots(1)], cache={cache}, on_event=admitted.append, max_wait=20
    )
    with httpx2.Client(transport=transport, base_url=WHERE, timeout=None) as client:
        try:
            interrupt_when(lambda: admitted and httpx2.get(WHERE + "/seen").json())
            client.post("/v1/embeddings", json={{"model": "m", "input": "{path}"}})
        except KeyboardInterrupt:
            print(client.post("/v1/embeddings", json={{"model": "m", "input": "b"}}).status_code)
    """

    async def handler(request, n):
        if request.path == "/seen":
            return reply(200, any(seen.method == "POST" for seen in server.seen))
        response, text = reply(), (await request.json())["input"]
        if text == "body":
            await response.prepare(request)
        if text != "b":
            await asyncio.Event().wait()
        return response

    async with serve(handler) as server:
        assert await output(server.url, program) == ["200"]


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param("call()", id="at once"),
        pytest.param("call(); atexit.register(call)", id="in an exit handler"),
        pytest.param(
            "threading.Thread(target=lambda: (threading.main_thread().join(), call())).start()",
            id="after the main thread",
        ),
        pytest.param(
            "call(); multiprocessing.get_context('fork').Process(target=call).start()",
            id="in a child",
            marks=posix,
        ),
    ],
)
async def test_a_shared_store_hears_the_last_settlement(store_url, ending):
    await output(store_url, SHARED, ending)
    limiter = Limiter(Slots(1), Rate(1000, unit="tokens"), store=store_url, name="n")
    calls = 2 if ending.startswith("call();") else 1
    assert (await used(limiter), await used(limiter, "requests")) == (7 * calls, 0)
    await limiter.aclose()


async def test_a_waiting_daemon_thread_does_not_hold_up_the_exit():
    program = """
    limiter = Limiter(Rate(1, per=600))
    with limiter:
        threading.Thread(target=limiter(print), args=["admitted"], daemon=True).start()
    while not asyncio.run(limiter.status()).waiting:
        time.sleep(0.01)
    print("done")
    """
    assert await output("", program) == ["done"]


@posix
async def test_a_forked_child_waits_and_sends_on_connections_of_its_own():
    program = """
    import httpx2, aiosluice.httpx2
    transport = aiosluice.httpx2.Transport(Provider("acme", Rate(1, per=0.05)))
    client = httpx2.Client(transport=transport)

    def ports():
        print(*(client.get(WHERE).text for _ in range(2)), flush=True)

    ports()
    if (child := os.fork()) == 0:
        ports()
        sys.exit()
    os.waitpid(child, 0)
    ports()
    """
    async with serve(lambda r, n: reply(200, r.transport.get_extra_info("peername")[1])) as server:
        ports = await output(server.url, program)
    assert ports[0] != ports[2]
    assert ports == [ports[0]] * 2 + [ports[2]] * 2 + [ports[0]] * 2


async def test_a_loop_whose_last_step_is_a_sync_call_ends_cleanly(store_url):
    program = """
    async def main():
        async with limiter.reserve(tokens=1):
            pass
        call()

    asyncio.run(main())
    import gc; gc.collect()
    print(int(max(row.used for row in asyncio.run(limiter.status()).limits)))
    """
    assert await output(store_url, SHARED, program) == ["8"]
