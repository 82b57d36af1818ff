"""What release 0.1.0 stored still opens whole. `data/v1/write.py` shows what the samples hold."""

import asyncio
import json
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import admit, call, reply, serve, used

from aiosluice import Limiter, Provider, Rate, Session, Slots, WaitTooLong
from aiosluice.cli import cli

SAMPLES = Path(__file__).parents[1] / "data" / "v1"
AGES = 10**10
SCOPE = {"key": "sample-key", "model": "m", "account": "acme"}
JOBS = Provider("jobs", Slots(1, "jobs"), Rate(100, per=1))  # The rate makes polls quick.


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{shutil.copy(SAMPLES / 'store.sqlite', tmp_path)}"
    server = request.getfixturevalue("redis_server")
    with server.client() as client:
        for key, saved in json.loads((SAMPLES / "redis.json").read_text()).items():
            if "hash" in saved:
                client.hset(key, mapping={k: bytes.fromhex(v) for k, v in saved["hash"].items()})
            else:
                client.zadd(key, saved["zset"])
            client.expireat(key, saved["expires"])
    return server.url


@pytest.fixture
async def server():
    def answer(request, _):
        if request.method == "POST":
            return reply(body={"id": "new", "status": "done"})
        return reply(body={"state": "rendering" if len(server.seen) == 1 else "done"})

    async with serve(answer) as server:
        yield server


@pytest.fixture
def session(store, server):
    """A budget is named after its origin, so the sample's is reached with the server as a proxy."""
    options = {"api_key": "sample-key", "account": "acme", "store": store, "proxy": server.url}
    return lambda provider: Session(provider, "http://api.test", **options)


async def test_windows_and_slots_keep_their_counts(store):
    limits = Rate(5, AGES), Rate(1000, AGES, "tokens"), Slots(1)
    limiter = Limiter(*limits, store=store, name="counts")
    rows = (await limiter.status()).limits
    assert {(row.unit, row.per): (row.used, row.reserved) for row in rows} == {
        ("requests", AGES): (2, 0),
        ("tokens", AGES): (80, 50),
        ("requests", 0): (1, 1),
    }
    with pytest.raises(WaitTooLong, match="1 requests at a time"):
        await admit(limiter, tokens=1, max_wait=0.1, **SCOPE)
    other_slot = SCOPE | {"account": "other"}
    with pytest.raises(WaitTooLong, match="1,000 tokens") as refusal:
        await admit(limiter, tokens=990, max_wait=5, **other_slot)
    assert refusal.value.retry_after > AGES / 2  # It is read from the stored entries.
    await admit(limiter, tokens=920, max_wait=5, **other_slot)
    await limiter.aclose()


async def test_headroom_stays_widened(store):
    limiter = Limiter(Rate(1000, AGES, "tokens"), store=store, name="widened")
    with pytest.raises(WaitTooLong):  # It would fit beside the usual headroom of 200.
        await admit(limiter, tokens=550, background=True, max_wait=0.2)
    await admit(limiter, tokens=500, background=True, max_wait=5)
    await limiter.aclose()


async def test_an_announced_limit_and_what_remains_of_it_still_hold(session, server):
    async with session(Provider("announced", Rate(100, AGES), window=AGES)) as api:
        (row,) = (await api.status()).limits
        assert (row.limit, row.used, row.allowed) == (80, 1, 4)
        for _ in range(3):
            await call(api, max_wait=5)
        with pytest.raises(WaitTooLong):
            await call(api, max_wait=0.1)
    assert len(server.seen) == 3


async def test_a_pause_still_holds(session, server):
    async with session(Provider("paused", Rate(100, AGES))) as api:
        (row,) = [row for row in (await api.status()).limits if row.cause == "server"]
        assert AGES / 2 < row.wait <= AGES
        with pytest.raises(WaitTooLong):
            await call(api)
    assert not server.seen


async def test_a_shrunk_share_still_holds(session):
    async with session(Provider("shrunk", Rate(10, AGES), shrinks=True)) as api:
        (row,) = [row for row in (await api.status()).limits if row.per]
        assert (row.limit, row.used, row.allowed) == (10, 7, 6)
        with pytest.raises(WaitTooLong):
            await call(api, max_wait=0.1)


async def test_a_held_job_is_taken_over_and_polled_by_its_own_rules(session, server):
    async with session(JOBS) as api:
        assert await used(api, "jobs") == 1
        job = await api.submit("/new", poll="/new/{id}", max_wait=30)
    poll = "GET", "/renders/held?key=sample-key"
    seen = [(sent.method, sent.path.removeprefix("http://api.test")) for sent in server.seen]
    assert (job.id, seen) == ("new", [poll, poll, ("POST", "/new")])


async def test_attaching_to_a_held_job_frees_the_stored_slot(session):
    async with session(JOBS) as api:
        job = await api.attach("held", poll="/renders/{id}", status_field="state")
        await job.result()
        assert await used(api, "jobs") == 0


def test_the_status_command_finds_every_budget(store):
    shown = CliRunner().invoke(cli, ["status", "--store", store]).output
    for text in ("widened", "jobs at http://api.test", "80 of 1,000 tokens", "leaves us 6"):
        assert text in shown


@pytest.mark.parametrize("torn", [0, 40])
async def test_a_half_done_run_resumes_with_only_what_is_left(tmp_path, torn):
    for sample in SAMPLES.glob("*.jsonl*"):
        shutil.copy(sample, tmp_path)
    output = tmp_path / "out.jsonl"
    before = output.read_bytes()
    output.write_bytes(before[: len(before) - torn])
    saved, nan, _, unknown = before.splitlines()

    async def resume(*options):
        async with serve(lambda *_: reply()) as server:
            command = ["-m", "aiosluice", "run", "in.jsonl", "-o", "out.jsonl", "--path", "/echo"]
            command += ["--base-url", server.url, *options]
            process = await asyncio.create_subprocess_exec(sys.executable, *command, cwd=tmp_path)
            status = await process.wait()
        return status, sorted(json.loads(sent.body)["name"] for sent in server.seen)

    assert await resume() == (1, ["refused", "unsent"])
    assert output.read_bytes().splitlines()[:3] == [saved, nan, unknown]
    assert await resume("--resend-unknown") == (0, ["killed", "unknown"])
    assert len(output.read_bytes().splitlines()) == 6
