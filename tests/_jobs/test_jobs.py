import asyncio
import random
from contextlib import suppress

import anyio
import pytest
from support import KEY, about, call, hang_up, now, reply, serve, session, start, used, virtual

from aiosluice import JobFailed, MemoryStore, Provider, Slots, SluiceError, WaitTooLong, providers
from aiosluice.testing import Samsa

pytestmark = virtual

JOBS, POLL = "/v1/jobs", "/v1/jobs/{id}"
SAMSA = providers.samsa()


def samsa(**options):
    return Samsa(duration=lambda spec: spec.get("seconds", 12), **options)


def submit(api, seconds=12, **options):
    return api.submit(JOBS, json={"seconds": seconds}, poll=POLL, **options)


async def run(api, seconds=12):
    return await (await submit(api, seconds)).result()


def polls(server):
    return [c for c in server.log if c.path.startswith(f"{JOBS}/")]


@pytest.mark.parametrize(
    ("length", "count", "share"),
    [
        (lambda draw: draw.lognormvariate(2.5, 0.2), 100, 0.8),
        (lambda draw: draw.choice([5, 60]) * draw.uniform(0.9, 1.1), 100, 0.87),
        (lambda draw: draw.uniform(590, 610), 15, 0.96),
    ],
    ids=["12 s", "mixed", "ten minutes"],
)
async def test_the_five_slots_are_kept_busy(length, count, share):
    random.seed(1)
    lengths = [length(random.Random(i)) for i in range(count)]
    async with samsa(latency=(0.01, 0.08)) as server, session(SAMSA, server) as api:
        documents = await asyncio.gather(*(run(api, seconds) for seconds in lengths))
    assert [document["result"]["seconds"] for document in documents] == lengths
    assert (server.statuses[429], server.peak_jobs) == (0, 5)
    free = [0] * 5
    for seconds in lengths:
        free[free.index(min(free))] += seconds
    assert max(free) / now() >= share
    assert len(polls(server)) < 40 * count


async def test_polls_leave_room_for_the_users_other_calls():
    random.seed(1)
    async with samsa() as server, session(SAMSA, server) as api:
        jobs, waits = asyncio.gather(*(run(api) for _ in range(80))), []
        while not jobs.done():
            await asyncio.sleep(6)
            began = now()
            await call(api)
            waits.append(now() - began)
    assert (server.statuses[429], sorted(waits)[int(0.9 * len(waits))]) == (0, 0)


async def test_polls_are_not_starved_by_the_users_other_calls():
    async with samsa() as server, session(SAMSA, server) as api:
        job = await submit(api)

        async def flood():
            while not job.done:
                await call(api)

        await asyncio.gather(*(flood() for _ in range(20)))
    assert now() < 200


@pytest.mark.parametrize("seed", range(3))
async def test_cancelled_waiters_never_lead_to_a_sixth_job(seed):
    draw = random.Random(seed)
    async with samsa(latency=(0.1, 0.6)) as server, session(SAMSA, server) as api:
        tasks = [await start(run(api)) for _ in range(60)]
        for task in tasks[::2]:
            asyncio.get_running_loop().call_later(
                draw.choice([draw.random(), draw.uniform(0, 120)]), task.cancel
            )
        assert {document["status"] for document in await asyncio.gather(*tasks[1::2])} == {
            "completed"
        }
        await asyncio.sleep(60)
        assert await used(api, "jobs") == 0
    assert (server.statuses[429], server.peak_jobs) == (0, 5)


async def test_a_submit_cancelled_on_the_wire_is_followed_and_one_in_line_is_never_sent():
    async with samsa(jobs=1, latency=1) as server, session(providers.samsa(jobs=1), server) as api:
        tasks = [await start(submit(api)) for _ in range(2)]
        await asyncio.sleep(0.5)
        [task.cancel() for task in tasks]
        await asyncio.sleep(5)
        assert await used(api, "jobs") == 1
        await asyncio.sleep(30)
        assert await used(api, "jobs") == 0
    assert server.statuses[202] == 1


async def test_a_failed_job_raises_with_its_document():
    async with samsa() as server, session(SAMSA, server) as api:
        job = await api.submit(JOBS, json={"fail": True}, poll=POLL)
        with pytest.raises(JobFailed, match="job_1") as caught:
            await job.result()
        assert (caught.value.document["status"], await used(api, "jobs")) == ("failed", 0)


@pytest.mark.parametrize(
    ("fault", "error", "held"),
    [
        (lambda _: reply(400), JobFailed, 0),
        (lambda _: reply(502), JobFailed, 1),
        (lambda _: reply(202, {"no": "id"}), JobFailed, 1),
        (hang_up, Exception, 1),
    ],
)
async def test_a_refused_submit_frees_its_slot_and_a_doubtful_one_holds_it(fault, error, held):
    async with (
        serve(lambda request, _: fault(request)) as server,
        session(providers.samsa(lapse=100), server) as api,
    ):
        with pytest.raises(error):
            await submit(api)
        assert (len(server.seen), await used(api, "jobs")) == (1, held)
        await asyncio.sleep(101)
        assert await used(api, "jobs") == 0


@pytest.mark.parametrize(
    ("job_id", "path"), [("a/b?c#d é", "a%2Fb%3Fc%23d%20%C3%A9"), ("..", "%2E%2E"), (7, "7")]
)
async def test_fields_are_parameters_and_the_id_is_escaped(job_id, path):
    states = ["QUEUED", "queued", "done"]
    async with (
        serve(lambda _, n: reply(200, {"job": {"ref": job_id, "state": states[n]}})) as server,
        session(providers.samsa(id_field="job.ref", status_field="job.state"), server) as api,
    ):
        job = await submit(api, active="queued")
        assert (job.id, (await job.result())["job"]["state"]) == (str(job_id), "done")
    assert server.seen[1].path == f"{JOBS}/{path}"


async def test_failed_polls_do_not_fail_the_job():
    async with samsa() as server, session(SAMSA, server) as api:
        job = await submit(api)
        server.script(500, times=7)
        server.script(200, "<html>")
        server.script(401)
        assert (await job.result())["status"] == "completed"


@pytest.mark.parametrize(("status", "reason"), [(404, "vanished"), (None, "deadline")])
async def test_a_job_that_vanishes_or_overruns_frees_its_slot(status, reason):
    async with samsa() as server, session(SAMSA, server) as api:
        job = await submit(api, 999, deadline=50)
        server.script(status, times=bool(status))
        with pytest.raises(JobFailed, match=reason):
            await job.result()
        assert (await used(api, "jobs"), now() <= 51) == (0, True)


async def test_a_webhook_frees_the_slot_at_once_and_polls_slow_down():
    async with samsa(jobs=1) as server, session(providers.samsa(jobs=1), server) as api:
        job = await submit(api, 2)
        waiting = await start(submit(api, 200))
        await asyncio.sleep(2.5)
        for _ in range(2):
            await api.job_ended(job.id, {"status": "completed"})
        assert (await job.result(), polls(server)) == ({"status": "completed"}, [])
        await (await waiting).result()
    assert [c.at for c in server.log[1:]] == [about(2.5 + 60 * i) for i in range(5)]


async def test_a_webhook_without_a_document_is_followed_by_one_poll():
    async with samsa() as server, session(SAMSA, server) as api:
        job = await submit(api, 1)
        await asyncio.sleep(1.5)
        await api.job_ended(job.id)
        assert await used(api, "jobs") == 0
        assert ((await job.result())["status"], now(), len(polls(server))) == (
            "completed",
            about(1.5),
            1,
        )


@pytest.mark.parametrize("same_session", [True, False])
async def test_a_webhook_may_come_before_the_submits_reply(same_session):
    store = MemoryStore()
    async with (
        samsa(latency=1) as server,
        session(SAMSA, server, store=store) as api,
        session(SAMSA, server, store=store) as other,
    ):
        pending = await start(submit(api, 0.1))
        await asyncio.sleep(1.5)
        await (api if same_session else other).job_ended("job_1")
        job = await pending
        assert await used(api, "jobs") == 0
        assert ((await job.result())["status"], now() <= 5) == ("completed", True)


async def test_someone_elses_jobs_pause_submits_only_and_use_no_attempts():
    async with (
        samsa() as server,
        session(SAMSA, server, api_key="theirs") as them,
        session(SAMSA, server) as api,
    ):
        for _ in range(4):
            await submit(them, 100)
        ours = await submit(api, 20)
        more = asyncio.gather(*(run(api, 90) for _ in range(4)))
        await asyncio.sleep(2)
        assert await call(api, max_wait=0) == 200
        await ours.result()
        assert now() < 30
        await more
    assert 10 < server.statuses[429] < 30


async def test_slots_outlive_their_session_and_attaching_counts_them_once(caplog):
    store = MemoryStore()
    async with samsa() as server:
        async with session(SAMSA, server, store=store) as api:
            jobs = [await submit(api) for _ in range(5)]
        assert "job_5" in caplog.text
        with pytest.raises(SluiceError, match="attach"):
            await jobs[0].result()
        async with session(SAMSA, server, store=store) as api:
            job = await api.attach(jobs[0].id, poll=POLL)
            assert (now(), await used(api, "jobs")) == (0, 5)
            assert (await job.result())["id"] == job.id
            assert await used(api, "jobs") == 4


@pytest.mark.parametrize("max_wait", [None, 0])
async def test_sessions_made_per_request_cannot_wedge_the_slots(max_wait):
    store = MemoryStore()
    async with samsa(latency=0.05) as server:
        while server.statuses[202] < 16:
            async with session(SAMSA, server, store=store) as api:
                with suppress(WaitTooLong):
                    await submit(api, max_wait=max_wait)
            await asyncio.sleep(1)
            assert now() < 130
    assert (server.statuses[429], server.peak_jobs) == (0, 5)


async def test_a_slot_that_nobody_can_follow_lapses():
    store, provider = MemoryStore(), providers.samsa(jobs=1, lapse=100)
    async with serve(
        lambda request, n: reply(202, {"id": n}) if request.method == "POST" else reply(403)
    ) as server:
        for _ in range(2):
            async with session(provider, server, store=store) as api:
                await submit(api)
    assert now() == about(100, 1)


async def test_a_followed_job_keeps_its_slot_beyond_the_lapse():
    async with samsa(jobs=1) as server, session(providers.samsa(jobs=1, lapse=2), server) as api:
        await asyncio.gather(run(api, 100), run(api, 1))
    assert server.statuses[429] == 0


async def test_a_session_cancelled_by_anyio_mid_submit_still_records_its_job():
    store = MemoryStore()
    async with samsa(latency=1) as server:
        for _ in range(5):
            with anyio.move_on_after(0.5):
                async with session(SAMSA, server, store=store) as api:
                    await submit(api)
        async with session(SAMSA, server, store=store) as api:
            await run(api)
    assert (now() < 60, server.statuses[429]) == (True, 0)


async def test_a_wrong_status_field_is_an_error_and_failing_polls_are_logged(caplog):
    async with samsa() as server, session(SAMSA, server) as api:
        with pytest.raises(JobFailed, match="set status_field"):
            await (await submit(api, 999, status_field="state")).result()
        assert await used(api, "jobs") == 1
        job = await submit(api)
        server.script(401, times=5)
        await job.result()
    assert caplog.text.count("keep failing (status 401)") == 1


async def test_bad_job_options_fail_before_anything_is_sent():
    async with samsa() as server, session(SAMSA, server) as api:
        with pytest.raises(ValueError, match="id_field"):
            await submit(api, id_field=None)
        with pytest.raises(ValueError, match="poll"):
            await api.submit(JOBS, poll=JOBS)
        with pytest.raises(TypeError, match="dedline"):
            await api.attach("a", poll=POLL, dedline=1)
    assert server.log == []


async def test_a_key_in_the_poll_url_is_not_stored():
    store = MemoryStore()
    async with samsa() as server, session(SAMSA, server, store=store) as api:
        job = await api.submit(JOBS, json={}, poll=f"{POLL}?v=1&token={KEY}")
        states = []
        await store.scan(None, states.extend)
        stored = str(states)
        assert ("v=1&token=" in stored, KEY in stored) == (True, False)
        assert (await job.result())["status"] == "completed"


def echo_owner(done_at=5):
    """Every account's first job is called 1, and its document names the key that asked."""

    def handler(request, n):
        status = "done" if now() >= done_at else "pending"
        return reply(200, {"id": 1, "status": status, "owner": request.headers["Authorization"]})

    return handler


@pytest.mark.parametrize(
    "whose",
    [
        lambda name: {"api_key": name, "account": name},
        lambda name: {"api_key": name},
        lambda name: {"headers": {"Authorization": f"Bearer {name}"}},
    ],
)
@pytest.mark.parametrize("how", ["submit", "attach"])
async def test_jobs_with_the_same_id_and_different_owners_are_apart(whose, how):
    async with serve(echo_owner()) as server, session(SAMSA, server) as api:
        target = JOBS if how == "submit" else "1"
        jobs = [await getattr(api, how)(target, poll=POLL, **whose(name)) for name in "ab"]
        assert [(await job.result())["owner"] for job in jobs] == ["Bearer a", "Bearer b"]


@pytest.mark.parametrize("scope", [("account",), ()])
@pytest.mark.parametrize("early", [False, True])
async def test_a_webhook_ends_only_its_own_accounts_job(scope, early):
    provider, hook = Provider("acme", Slots(5, "jobs", scope)), {"status": "done", "owner": "hook"}
    async with serve(echo_owner(100)) as server, session(provider, server) as api:
        if early:
            await api.job_ended("1", hook, account="b")
        a, b = [await submit(api, account=name) for name in "ab"]
        if not early:
            assert await used(api, "jobs") == 2
            await api.job_ended("1", hook, account="b")
        assert (await b.result(), a.done, await used(api, "jobs")) == (hook, False, 1)
        assert (await a.result())["owner"] == f"Bearer {KEY}"


async def test_a_webhook_without_the_jobs_key_has_it_polled_at_once():
    async with serve(echo_owner(0.5)) as server, session(SAMSA, server) as api:
        job = await submit(api, api_key="other")
        await asyncio.sleep(0.5)
        await api.job_ended("1", {"status": "done", "owner": "hook"})
        assert ((await job.result())["owner"], now()) == ("Bearer other", about(0.5))


@pytest.mark.parametrize("same_session", [True, False])
async def test_two_keys_jobs_with_the_same_id_hold_a_slot_each(same_session):
    store, hook = MemoryStore(), {"status": "done", "owner": "hook"}
    async with (
        serve(echo_owner(100)) as server,
        session(SAMSA, server, store=store) as api,
        session(SAMSA, server, store=store) as other,
    ):
        a = await submit(api, api_key="a")
        b = await submit(api if same_session else other, api_key="b")
        assert await used(api, "jobs") == 2
        await api.job_ended("1", hook, api_key="a")
        await asyncio.sleep(5)
        assert (await a.result(), b.done, await used(api, "jobs")) == (hook, False, 1)
        await b.result()
        assert await used(api, "jobs") == 0


async def test_a_webhook_without_the_jobs_key_has_another_session_poll_it():
    store = MemoryStore()
    async with (
        serve(echo_owner(0.5)) as server,
        session(SAMSA, server, store=store) as api,
        session(SAMSA, server, store=store) as receiver,
    ):
        job = await submit(api, api_key="other", webhook=True)
        await receiver.job_ended("1")
        await job.result()
        assert (now(), await used(api, "jobs")) == (about(1), 0)


async def test_a_job_left_behind_under_another_key_is_taken_over():
    store, provider = MemoryStore(), providers.samsa(jobs=1)
    async with samsa(jobs=1) as server:
        for key in "ab":
            async with session(provider, server, store=store, api_key=key) as api:
                await submit(api)
    assert (now() < 30, server.statuses[429]) == (True, 0)


@pytest.mark.parametrize("order", [1, -1])
async def test_a_crowded_refusal_pauses_the_job_slots_and_not_the_request_slots(order):
    def handler(request, n):
        if n == 0:
            return reply(429, {"error": {"code": "too_many_active_jobs"}}, Retry_After=20)
        return reply(200, {"id": n, "status": "done"})

    provider = Provider("acme", *[Slots(3), Slots(5, "jobs")][::order], judge=SAMSA.judge)
    async with serve(handler) as server, session(provider, server) as api:
        refused = await start(submit(api))
        await asyncio.sleep(1)
        assert await call(api, max_wait=0) == 200
        with pytest.raises(WaitTooLong):
            await submit(api, max_wait=10)
        await refused
    assert [sent.at for sent in server.seen] == [about(0), about(1), about(20)]


async def test_no_job_is_accepted_while_the_session_closes():
    async with samsa(latency=1) as server, session(SAMSA, server) as api:
        on_the_wire = await start(submit(api))
        await asyncio.sleep(0.5)
        closing = await start(api.aclose())
        with pytest.raises(RuntimeError, match="closed"):
            await submit(api)
        with pytest.raises(RuntimeError, match="closed"):
            await api.attach("job_1", poll=POLL)
        await closing
        assert ((await on_the_wire).id, len(server.log)) == ("job_1", 1)


async def refuse_to_sign(request, handler):
    raise LookupError("no signature")


@pytest.mark.parametrize(
    "mistake",
    [
        {"headers": {"X-Count": 5}},
        {"headers": {"X-Note": "a\r\nb"}},
        {"proxy": "http://[bad"},
        {"middlewares": [refuse_to_sign]},
    ],
)
async def test_a_submit_that_never_leaves_holds_nothing(mistake):
    async with samsa() as server, session(SAMSA, server) as api:
        with pytest.raises((TypeError, ValueError, LookupError)):
            await submit(api, **mistake)
        assert (await used(api, "jobs"), await used(api, "requests"), server.log) == (0, 0, [])


async def test_a_submit_whose_reply_breaks_a_middleware_holds_its_slot():
    async def choke(request, handler):
        (await handler(request)).release()
        raise LookupError("unreadable")

    async with samsa() as server, session(SAMSA, server) as api:
        with pytest.raises(LookupError):
            await submit(api, middlewares=[choke])
        assert await used(api, "jobs") == 1


def run_first_step_at_once(loop, coroutine, **options):
    """The eager task factory, or on Python 3.11 one that refuses to start our tasks."""
    if hasattr(asyncio, "eager_task_factory"):
        return asyncio.eager_task_factory(loop, coroutine, **options)
    assert not coroutine.__qualname__.startswith(("JobTracker", "Poller", "Batcher"))
    return asyncio.Task(coroutine, loop=loop, **options)


async def test_with_eager_tasks_a_waiting_submit_takes_over_a_closed_sessions_jobs():
    store = MemoryStore()
    async with samsa() as server, session(SAMSA, server, store=store) as second:
        asyncio.get_running_loop().set_task_factory(run_first_step_at_once)
        async with session(SAMSA, server, store=store) as first:
            for _ in range(5):
                await submit(first)
            sixth = await start(submit(second))
            await asyncio.sleep(2)
        await sixth
    assert now() < 30
