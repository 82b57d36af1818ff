"""`aiosluice run` after the input or the options have changed."""

import hashlib
import json
import os
import random
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from aiohttp import web

from aiosluice.cli.run import journal, resume

DATA = Path(__file__).parents[1] / "data"


def numbered(*answers):
    return {f"row-{n}": answer for n, answer in enumerate(answers, 1)}


def test_added_edited_moved_and_removed_rows_cost_only_themselves(desk):
    desk.texts(*"abcde")
    desk.run()
    desk.asked()
    desk.texts(*"xecBa")
    assert "kept in out.jsonl.earlier: 2" in desk.run()
    assert (desk.asked(), desk.answers()) == (["B", "x"], numbered(*"XECBA"))
    assert desk.answers("out.jsonl.earlier") == {"row-2": "B", "row-4": "D"}
    desk.texts(*"abcde")
    desk.run()
    assert (desk.asked(), desk.answers()) == ([], numbered(*"ABCDE"))


def test_an_answer_follows_its_call_when_ids_change(desk):
    desk.write("in.csv", "id,text\n1,a\n2,b\n")
    desk.run("--id-column", "id")
    desk.write("in.csv", "id,text\n2,a\n7,b\n1,c\n")
    desk.run("--id-column", "id")
    assert (desk.asked(), desk.answers()) == (["a", "b", "c"], {"2": "A", "7": "B", "1": "C"})


def test_equal_rows_each_have_an_answer_of_their_own(desk):
    desk.answer = lambda prompt: str(len(desk.bodies))
    desk.texts(*"aaa")
    desk.run("--concurrency", "1")
    desk.texts(*"aaaa")
    desk.run()
    assert desk.answers() == numbered(*"1234")
    for texts in ("a", "aaaaa"):
        desk.texts(*texts)
        desk.run()
    assert sorted(desk.answers().values()) == list("12345")


def test_a_higher_ceiling_asks_only_the_cut_answers(desk):
    desk.texts("ab", "abcd", "abcdefgh")
    assert "2 cut short" in desk.run("--max-tokens", "3")
    desk.asked()
    assert "2 cut short" in desk.run("--max-tokens", "2")
    assert desk.asked() == []
    desk.run("--max-tokens", "5")
    assert desk.asked() == ["abcd", "abcdefgh"]
    desk.run()
    assert (desk.asked(), desk.answers()) == (["abcdefgh"], numbered("AB", "ABCD", "ABCDEFGH"))
    assert len(desk.lines("out.jsonl.earlier")) == 3


def test_a_higher_ceiling_is_a_change_if_replies_do_not_tell_what_was_cut(desk):
    desk.reply = lambda body: {"text": "a"}
    desk.texts(*"ab")
    desk.run("--max-tokens", "3")
    assert "--ask-again" in desk.run("--max-tokens", "4", status=2)


@pytest.mark.parametrize(
    "change", [("--model", "n"), ("--prompt", "{text}?"), ("--system", "s"), ("--set", "seed=1")]
)
def test_asking_many_rows_again_needs_a_flag_and_deletes_nothing(desk, change):
    desk.texts(*"abc")
    desk.run()
    before = desk.lines()
    assert "3 of the 3 rows" in desk.run(*change, status=2)
    assert (len(desk.asked()), desk.lines()) == (3, before)
    desk.run(*change, "--ask-again")
    assert (len(desk.asked()), desk.lines("out.jsonl.earlier")) == (3, before)
    desk.run()
    assert (desk.asked(), desk.lines()) == ([], before)


@pytest.mark.parametrize(("edited", "status"), [(30, 0), (31, 2)])
def test_many_is_more_than_a_tenth(desk, edited, status):
    desk.texts(*range(300))
    desk.run()
    desk.texts(*range(edited, 300 + edited))
    desk.run(status=status)
    assert len(desk.bodies) == (300 if status else 330)


def test_the_order_of_fields_matters_only_in_a_schema(desk):
    desk.reply = lambda body: {"ok": 1}
    options = {"source": "in.jsonl"}
    desk.jsonl({"a": 1, "b": {"c": 1, "d": 2}}, {"properties": {"why": 1, "label": 1}})
    desk.run("--path", "/p", **options)
    desk.jsonl({"b": {"d": 2, "c": 1}, "a": 1}, {"properties": {"label": 1, "why": 1}})
    desk.run("--path", "/p", **options)
    assert [list(body["properties"]) for body in desk.bodies[2:]] == [["label", "why"]]


def test_the_rows_of_a_trial_count_for_the_full_run(desk):
    desk.texts(*"abcd")
    assert "2 left out by --limit" in desk.run("--limit", "2")
    assert desk.asked() == ["a", "b"]
    desk.run()
    desk.run("--limit", "1")
    assert (desk.asked(), desk.answers()) == (["c", "d"], numbered(*"ABCD"))


def test_starting_over_does_not_use_the_earlier_answers(desk):
    for texts in ("ab", "a"):
        desk.texts(*texts)
        desk.run()
    (desk.folder / "out.jsonl").unlink()
    desk.texts(*"ab")
    desk.run()
    assert (desk.asked(), desk.answers("out.jsonl.earlier")) == (list("aabb"), {"row-2": "B"})


def test_a_row_that_was_in_flight_at_a_kill_is_known_wherever_it_moves(desk):
    desk.reply = lambda body: None if "b" in body["messages"][0]["content"] else desk.chat(body)
    desk.texts(*"abc")
    process = desk.start("--concurrency", "1")
    desk.wait_until(lambda: len(desk.bodies) == 2)
    process.kill()
    process.wait()
    desk.texts(*"bxca")
    desk.run(status=1)
    assert (desk.asked(), desk.answers()) == (list("abcx"), numbered("outcome_unknown", *"XCA"))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (resume.Resumption, "_set_aside"),
        (resume.Resumption, "_write_draft"),
        (journal.Journal, "begin_run"),
        (Path, "replace"),
        (os, "fsync"),
    ],
)
def test_a_failure_at_any_step_of_fitting_the_record_loses_nothing(desk, monkeypatch, owner, name):
    def fail(*_):
        raise OSError("No space left on device")

    desk.texts(*"abc")
    desk.run()
    desk.texts(*"cax")
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, fail)
        assert "No space left" in desk.run(status=1)
    with (desk.folder / "out.jsonl.earlier").open("a") as file:
        file.write('{"id": "aios')
    desk.run()
    desk.texts(*"bcaxb")
    desk.run()
    assert (desk.asked(), desk.answers()) == (list("abbcx"), numbered(*"BCAXB"))


def test_over_many_random_edits_no_answer_is_paid_for_twice(desk):
    chance, most = random.Random(3), dict.fromkeys("abcdefgh", 0)
    for _ in range(25):
        texts = chance.choices(list(most), k=chance.randint(1, 12))
        most = {text: max(times, texts.count(text)) for text, times in most.items()}
        desk.texts(*texts)
        desk.run("--ask-again")
        assert desk.answers() == numbered(*map(str.upper, texts))
    assert "".join(desk.asked()) == "".join(text * times for text, times in most.items())


def test_the_stored_format_of_version_2(desk):
    """If this fails, the format has changed, and users would pay for their rows again."""
    asked = (
        'POST /v1/chat/completions\n{"messages":[{"content":"\\u00e8","role":"user"}],"model":"m"}'
    )
    digest = hashlib.sha256(asked.encode()).hexdigest()[:32]
    desk.texts("è")
    desk.run("--max-tokens", "20")
    assert re.fullmatch(f"aiosluice-v2-{digest}-20-[0-9a-f]{{8}}-1", desk.lines()[0]["id"])
    with closing(sqlite3.connect(desk.folder / "out.jsonl.journal")) as db:
        query = "SELECT t.name || '.' || c.name FROM sqlite_master t, pragma_table_info(t.name) c"
        assert db.execute("PRAGMA user_version").fetchone() == (2,)
        assert {name for (name,) in db.execute(query)} == {
            *("run.name", "run.last", "run.earlier_from", "tables.sha256"),
            *("sent.row", "sent.id", "sent.custom_id", "sent.line"),
            *("version_1.row", "version_1.run", "version_1.digest", "version_1.max_tokens"),
        }
    desk.jsonl({"max_tokens": 20, "model": "m", "messages": [{"role": "user", "content": "è"}]})
    desk.run("--path", "/v1/chat/completions", source="in.jsonl")
    assert desk.asked() == ["è"]


@pytest.fixture
def version_1(desk):
    def copy(output):
        for sample in (DATA / "v1").glob("*.jsonl*"):
            shutil.copy(sample, desk.folder / sample.name.replace("out.jsonl", output))
        desk.reply = lambda body: web.json_response(body)
        return lambda *options, status=1: desk.run(
            "--path", "/echo", *options, source="in.jsonl", output=output, status=status
        )

    return copy


def test_version_1_resumes_by_row_once_it_has_been_read(desk, version_1):
    run, source = version_1("out.jsonl"), desk.folder / "in.jsonl"
    rows = source.read_text().splitlines(keepends=True)
    source.write_text("".join(reversed(rows)))
    assert "adding --limit 0" in run(status=2)
    source.write_text("".join(rows))
    run("--limit", "0", status=0)
    assert desk.bodies == []
    source.write_text("".join(reversed(rows)))
    run()
    assert sorted(body["name"] for body in desk.bodies) == ["refused", "unsent"]
    errors = {line["custom_id"]: line["error"]["code"] for line in desk.lines() if line["error"]}
    assert errors == {"unknown": "outcome_unknown", "killed": "outcome_unknown"}


def test_version_1_under_a_tables_name_becomes_the_record_and_takes_new_rows(desk, version_1):
    run = version_1("out.csv")
    with (desk.folder / "in.jsonl").open("a") as file:
        file.write(json.dumps({"custom_id": "new", "name": "new"}))
    run()
    assert sorted(body["name"] for body in desk.bodies) == ["new", "refused", "unsent"]
    header, saved, *_ = desk.table()
    assert header == ["custom_id", "body", "answer", "error", "name", "score"]
    assert (saved[0], saved[4:], len(desk.lines("out.csv.jsonl"))) == ("saved", ["saved", "1"], 7)


def test_with_ids_removed_and_added_rows_are_not_taken_for_a_change(desk):
    def run(ids, *options, prefix="", status=0):
        desk.write("in.csv", "custom_id,text\n" + "".join(f"{prefix}{n},t{n}\n" for n in ids))
        return desk.run(*options, status=status)

    run(range(100))
    run(range(60, 160))
    assert len(desk.asked()) == 160
    assert "100 of the 100 rows" in run(range(60, 160), "--model", "n", prefix="new", status=2)
    assert "100 of the 100 rows" in run(range(60, 170), "--model", "n", status=2)


def test_a_trial_of_a_higher_ceiling_leaves_the_other_cut_answers_in_place(desk):
    desk.texts("abc", "def")
    desk.run("--max-tokens", "2")
    desk.run("--max-tokens", "5", "--limit", "1")
    assert desk.answers() == numbered("ABC", "DE")
    desk.run("--max-tokens", "5")
    assert (desk.asked(), desk.answers()) == (["abc", "abc", "def", "def"], numbered("ABC", "DEF"))
