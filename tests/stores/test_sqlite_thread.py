"""The SQLite store's thread serves as long as anyone needs it, and no longer."""

import subprocess
import sys

AFTER_THE_MAIN_THREAD = """
import asyncio, sys, threading
from aiosluice import Limiter, Slots
from aiosluice.stores.sqlite import SQLiteStore

limiter = Limiter(Slots(1), store=SQLiteStore(sys.argv[1], patience=1), name="budget")
connected = threading.Event()

async def main():
    async with limiter:
        connected.set()
        threading.main_thread().join()
    async with limiter:
        print("admitted")

threading.Thread(target=asyncio.run, args=(main(),)).start()
connected.wait()
"""

NEVER_SHUT_DOWN = """
import asyncio, sys
from aiosluice import Limiter, Slots

limiter = Limiter(Slots(1), store=f"sqlite:///{sys.argv[1]}", name="budget")
asyncio.new_event_loop().run_until_complete(limiter.reserve().__aenter__())
print("admitted")
"""


def run(program, folder):
    command = [sys.executable, "-c", program, str(folder / "budgets.db")]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_a_thread_can_use_the_store_after_the_main_thread_has_ended(tmp_path):
    ran = run(AFTER_THE_MAIN_THREAD, tmp_path)
    assert (ran.stdout, ran.stderr) == ("admitted\n", "")


def test_a_loop_that_is_never_shut_down_does_not_keep_the_process_alive(tmp_path):
    assert run(NEVER_SHUT_DOWN, tmp_path).stdout == "admitted\n"
