"""`aiosluice run --poll`, against the Samsa simulator."""

import signal
from collections import Counter

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from aiosluice.testing import Samsa

SAMSA = "--provider", "samsa", "--path", "/v1/jobs", "--per", "1"
POLL = *SAMSA, "--poll", "/v1/jobs/{id}"
JSONL = {"source": "in.jsonl"}


@pytest.fixture
def samsa(desk, serve):
    server = serve(Samsa(100_000, per=1, duration=lambda spec: spec.get("seconds", 0.2)))
    desk.url = server.url
    desk.jsonl(*({"n": n} for n in range(12)))
    return server


def results(desk):
    return sorted(line["response"]["body"]["result"]["n"] for line in desk.lines())


def test_each_row_holds_a_slot_and_its_final_document_is_the_answer(desk, samsa):
    desk.run(*POLL, **JSONL)
    assert results(desk) == list(range(12))
    assert (samsa.statuses[202], samsa.statuses[429], samsa.peak_jobs) == (12, 0, 5)


@pytest.mark.parametrize("stop", [signal.SIGTERM, 9])
def test_after_a_stop_the_jobs_are_followed_wherever_their_rows_move(desk, samsa, stop):
    rows = [{"n": n, "seconds": 3 if n < 5 else 0.1} for n in range(8)]
    desk.jsonl(*rows)
    process = desk.start(*POLL, **JSONL)

    def all_are_followed():  # A first poll may leave just before its job's id is journalled.
        polls = Counter(call.path for call in list(samsa.log) if call.method == "GET")
        return len(polls) >= 5 and min(polls.values()) > 1

    desk.wait_until(all_are_followed)
    process.send_signal(stop)
    process.communicate()
    assert "Add --poll" in desk.run(*SAMSA, **JSONL, status=2)
    desk.jsonl(*reversed(rows))
    desk.run(*POLL, **JSONL)
    assert (results(desk), samsa.statuses[202], samsa.statuses[429]) == (list(range(8)), 8, 0)


def test_without_poll_the_first_job_stops_the_run_and_is_followed_later(desk, samsa):
    assert "--poll '/v1/jobs/{id}'" in desk.run(*SAMSA, **JSONL, status=1)
    assert (samsa.statuses, desk.answers()) == ({202: 1}, {"row-1": "job_running"})
    desk.run(*POLL, **JSONL)
    assert (results(desk), samsa.statuses[202]) == (list(range(12)), 12)


def test_pending_documents_that_were_saved_are_followed_once_poll_is_given(desk, samsa):
    desk.jsonl({"n": 0}, {"n": 1})
    desk.run(*SAMSA, **JSONL, status=1)
    desk.run(*SAMSA, "--no-poll", **JSONL)
    assert [(line["error"], line["response"]["body"]["status"]) for line in desk.lines()] == [
        (None, "pending")
    ] * 2
    desk.run(*POLL, **JSONL)
    assert (results(desk), samsa.statuses[202]) == ([0, 1], 2)


def test_a_wrong_poll_path_stops_the_run_and_loses_no_job(desk, samsa):
    assert "Check --poll" in desk.run(*SAMSA, "--poll", "/v1/jobs/x{id}", **JSONL, status=1)
    assert samsa.statuses[202] < 12
    desk.run(*POLL, **JSONL)
    assert (results(desk), samsa.statuses[202]) == (list(range(12)), 12)


def test_a_failed_job_is_started_again_only_on_request(desk, samsa):
    desk.jsonl({"fail": True}, {"webhook_url": "nowhere"})
    for options, started in [((), 1), ((), 1), (("--resend-unknown",), 2)]:
        assert "ended as 'failed'" in desk.run(*POLL, *options, **JSONL, status=1)
        assert samsa.statuses[202] == started
    assert desk.answers() == {"row-1": "outcome_unknown", "row-2": "refused"}


def test_another_services_fields_and_statuses(desk, serve):
    states = iter(["queued", "baking", "done"])

    async def handle(request):
        return web.json_response(
            {"task": {"key": "a/b", "state": next(states)}, "at": request.raw_path}
        )

    desk.url = f"http://127.0.0.1:{serve(RawTestServer(handle)).port}"
    desk.jsonl({"n": 1})
    fields = "--id-field", "task.key", "--status-field", "task.state", "--active", "baking"
    desk.run("--path", "/t", "--poll", "/t/{id}", "--per", "1", *fields, **JSONL)
    body = desk.lines()[0]["response"]["body"]
    assert (body["task"]["state"], body["at"]) == ("done", "/t/a%2Fb")


@pytest.mark.parametrize(
    ("http_status", "word", "exit_status"),
    [(201, "pending", 0), (202, "pending", 1), (200, "queued", 1), (200, "completed", 0)],
)
def test_without_a_preset_a_202_or_the_status_shows_a_job(desk, http_status, word, exit_status):
    desk.reply = lambda body: web.json_response({"id": 1, "status": word}, status=http_status)
    desk.jsonl({"n": 1})
    assert ("Add --poll" in desk.run("--path", "/p", **JSONL, status=exit_status)) == exit_status


def test_the_forecast_knows_about_slots(desk):
    desk.jsonl(*({"n": n} for n in range(200)))
    said = desk.run(*POLL, "--dry-run", **JSONL)
    assert "Binding limit: 5 jobs at a time\nExpected time: 13 min, if a job takes 20 s" in said
    assert "20 jobs at a time" in desk.run(*POLL, "--jobs", "20", "--dry-run", **JSONL)
    assert "add --poll" in desk.run(*SAMSA, "--dry-run", **JSONL)


@pytest.mark.parametrize(
    ("poll", "message"), [("/v1/jobs", "must hold {id}"), ("jobs/{id}", "neither a path")]
)
def test_a_bad_poll_is_refused(desk, poll, message):
    desk.jsonl({"n": 1})
    assert message in desk.run(*SAMSA, "--poll", poll, **JSONL, status=2)
