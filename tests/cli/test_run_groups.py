"""Several rows in one call."""

import json

import pytest
from aiohttp import web

from aiosluice.cli.run.answers import text_of, was_cut
from aiosluice.cli.run.packing import Packing
from aiosluice.cli.run.replies import RawReply
from aiosluice.testing import Userbot

TEXTS = list("abcdefghij")
ANSWERS = {f"row-{n}": text.upper() for n, text in enumerate(TEXTS, 1)}


def sizes(desk):
    return sorted(len(json.loads(p)) if p[0] == "{" else 1 for p in desk.asked())


def test_the_instructions_go_once_and_the_ceiling_is_for_each_row(desk):
    desk.texts("è", 'b"')
    desk.run("--pack", "2", "--system", "Be brief", "--max-tokens", "20", "--prompt", "Q: {text}")
    [body] = desk.bodies
    system, user = body["messages"]
    assert (system["role"], system["content"].count("Be brief")) == ("system", 1)
    assert (user["content"], body["max_tokens"]) == ('{"r1": "Q: è", "r2": "Q: b\\""}', 56)
    assert desk.answers() == {"row-1": "Q: È", "row-2": 'Q: B"'}
    responses = [line["response"] for line in desk.lines()]
    assert [(r["rows_in_call"], "usage" in r["body"]) for r in responses] == [(2, True), (2, False)]


def test_long_instructions_in_the_prompt_go_once_too(desk):
    desk.texts(*"ab")
    desk.run("--pack", "2", "--prompt", "Be {{very}} brief. " * 20 + "{text}!")
    system, user = desk.bodies[0]["messages"]
    assert system["content"].endswith("Be {very} brief. " * 20)
    assert json.loads(user["content"]) == {"r1": "a!", "r2": "b!"}
    desk.run("--pack", "2", "--prompt", "Q: {text}" + " Be {{very}} brief." * 20, output="other")
    system, user = desk.bodies[1]["messages"]
    assert system["content"].endswith(" Be {very} brief." * 20)
    assert json.loads(user["content"]) == {"r1": "Q: a", "r2": "Q: b"}


@pytest.mark.parametrize(
    "packed",
    [
        lambda answers: json.dumps(dict(reversed(answers.items()))),
        lambda answers: f"Sure {{ok}}:\n```json\n{json.dumps(answers, indent=2)}\n```\nDone.",
        lambda answers: json.dumps({"answers": answers | {"r99": "stray"}}),
        lambda answers: json.dumps([{id: answer} for id, answer in answers.items()]),
        lambda answers: "\n".join(json.dumps({id: answer}) for id, answer in answers.items()),
        lambda answers: json.dumps(answers).upper(),
        lambda answers: json.dumps({"note": "hi", **answers}),
        lambda answers: f'<think>{{"r1": "draft"}}</think>{json.dumps(answers)}',
    ],
)
def test_answers_are_matched_by_id(desk, packed):
    desk.packed = packed
    desk.texts(*TEXTS)
    desk.run("--pack", "4")
    assert (sizes(desk), desk.answers()) == ([2, 4, 4], ANSWERS)
    desk.run()
    assert desk.bodies == []


@pytest.mark.parametrize(
    ("packed", "expected", "again", "alone"),
    [
        (lambda a: json.dumps({k: v for k, v in a.items() if v not in "CD"}), [1, 1, 2, 10], 2, 2),
        (lambda a: json.dumps(a | {"r10": None}), [1, 10], 1, 1),
        (lambda a: json.dumps(a)[:-1] + ', "r9": "?"}', [1, 10], 1, 1),
        (lambda a: f'{{"r10": "draft"}} No: {json.dumps(a | {"r10": None})}', [1, 10], 1, 1),
        (lambda a: json.dumps(a)[:70], [4, 10], 4, 0),
        (lambda a: json.dumps(list(a.values())), [1] * 10 + [2, 2, 2, 2, 3, 3, 5, 5, 10], 10, 10),
    ],
    ids=["left out", "null", "twice", "draft", "cut", "by position"],
)
def test_missing_rows_are_asked_in_smaller_groups(desk, packed, expected, again, alone):
    desk.packed = packed
    desk.texts(*TEXTS)
    said = desk.run("--pack", "10")
    assert (sizes(desk), desk.answers()) == (expected, ANSWERS)
    assert f"{again} rows got no answer in their group and were asked again, {alone} of" in said


def test_a_row_that_the_server_refuses_does_not_take_its_group_with_it(desk):
    desk.reply = lambda body: web.Response(status=400) if "BAD" in str(body) else desk.chat(body)
    desk.texts("a", "BAD", "c", "d")
    desk.run("--pack", "4", status=1)
    assert desk.answers() == {"row-1": "A", "row-2": "refused", "row-3": "C", "row-4": "D"}


def test_a_group_that_may_have_been_billed_is_not_sent_again(desk):
    desk.reply = lambda body: web.Response(status=504) if '"a"' in str(body) else None
    desk.texts(*"abcd")
    process = desk.start("--pack", "2", "--concurrency", "1")
    desk.wait_until(lambda: len(desk.bodies) == 2)
    process.kill()
    process.wait()
    desk.run("--pack", "2", status=1)
    assert (sizes(desk), list(desk.answers().values())) == ([2, 2], ["outcome_unknown"] * 4)


def test_a_groups_torn_lines_are_restored(desk):
    desk.texts(*TEXTS)
    desk.run("--pack", "10")
    output = desk.folder / "out.jsonl"
    output.write_bytes(output.read_bytes()[:700])
    desk.run()
    assert (sizes(desk), desk.answers()) == ([10], ANSWERS)


def test_a_group_too_large_for_the_limit_is_split_before_it_is_sent(desk):
    desk.texts(*TEXTS)
    desk.run("--pack", "10", "--tokens", "8000", "--max-tokens", "1000", "--per", "0.1")
    assert (sizes(desk), desk.answers()) == ([5, 5], ANSWERS)


def test_only_rows_that_are_otherwise_equal_share_a_call(desk):
    def row(text, **fields):
        return {"model": "m", "messages": [{"role": "user", "content": text}], **fields}

    options = "--pack", "5", "--path", "/v1/chat/completions"
    desk.jsonl(row("a"), row("b", model="n"), row("c"), row("d", tools=[1]), row("e", tools=[1]))
    assert "Calls: 4, for 5 rows" in desk.run(*options, "--dry-run", source="in.jsonl")
    desk.run(*options, source="in.jsonl")
    assert desk.asked() == ["b", "d", "e", '{"r1": "a", "r2": "c"}']
    assert "--pack needs calls" in desk.run(*options, "--set", "n=2", source="in.jsonl", status=2)


@pytest.mark.parametrize(
    "reply",
    [
        lambda text: {"content": [{"type": "text", "text": text}], "stop_reason": "max_tokens"},
        lambda text: {"candidates": [{"content": {"parts": [{"text": text}]}}]},
        lambda text: {"output": [{"type": "message", "content": [{"text": text}]}]},
    ],
)
def test_each_row_gets_a_reply_in_its_vendors_shape(reply):
    parts = Packing(3).split(RawReply.of(reply('{"r2": {"r1": "è"}, "r1": "a", "r3": 12')), 3)
    assert [text_of(part) for part in parts] == ["a", '{"r1": "è"}', None]
    assert (was_cut(parts[0]), parts[0].keys() >= reply("").keys()) == (False, True)


EMBED = "--path", "/v1/embeddings"


def vectors(body):
    """Each text is a number, and its own vector. They come in reverse order."""
    texts = body["input"] if isinstance(body["input"], list) else [body["input"]]
    if "bad" in texts:
        return web.json_response({"error": {"param": "input"}}, status=400)
    data = [{"index": index, "embedding": [float(text)]} for index, text in enumerate(texts)]
    return {"data": data[::-1], "usage": {"total_tokens": len(texts)}}


def embedded(desk):
    return [row[1] and json.loads(row[1])[0] for row in desk.table()[1:]]


def test_embedding_rows_travel_in_groups_and_each_gets_its_own_vector(desk):
    desk.reply = vectors
    desk.texts(*range(6000))
    desk.run(*EMBED, output="out.csv")
    assert ([len(body["input"]) for body in desk.bodies], embedded(desk)) == (
        [400] * 15,
        list(range(6000)),
    )
    bodies = [line["response"]["body"] for line in desk.lines("out.csv.jsonl")]
    assert sum(body["usage"]["total_tokens"] for body in bodies if "usage" in body) == 6000


def test_a_bad_text_fails_alone_and_a_bad_model_costs_one_call(desk):
    desk.texts(1, 2, "bad", 4)
    desk.reply = lambda body: web.json_response({"error": {"param": "model"}}, status=400)
    desk.run(*EMBED, output="out.csv", status=1)
    assert len(desk.bodies) == 1
    desk.reply = vectors
    desk.run(*EMBED, output="out.csv", status=1)
    assert embedded(desk) == [1, 2, "", 4]


def test_a_server_that_does_not_answer_lists_gets_one_text_at_a_time(desk):
    desk.reply = lambda body: vectors({"input": body["input"][0]})
    desk.texts(*range(1, 9))
    desk.run(*EMBED, output="out.csv")
    assert (len(desk.bodies), embedded(desk)) == (9, list(range(1, 9)))


def test_embedding_groups_are_cut_to_the_room_and_a_kill_affects_only_rows_that_left(desk):
    desk.reply = lambda body: None
    desk.texts(*(f"{n:040}" for n in range(100)))
    process = desk.start(*EMBED, "--tokens", "5000", output="out.csv")
    desk.wait_until(lambda: desk.bodies)
    process.kill()
    process.wait()
    flown, desk.reply = len(desk.bodies[0]["input"]), vectors
    desk.run(*EMBED, output="out.csv", status=1)
    assert 1 < flown < 100
    assert embedded(desk) == [""] * flown + list(range(flown, 100))


def test_embedding_groups_keep_to_the_token_limit(desk, serve):
    server = serve(Userbot(tokens=5000, per=0.3))
    desk.url = server.url
    desk.texts(*(f"review number {n} " * 4 for n in range(600)))
    desk.run(*EMBED, "--provider", "userbot", "--tokens", "5000", "--per", "0.3")
    assert (len(desk.lines()), server.statuses[429]) == (600, 0)
    assert server.statuses[200] < 100


def test_the_simulator_answers_a_pack(desk, serve):
    server = serve(Userbot(per=1, answer=lambda prompt: 1))
    desk.url = server.url
    desk.texts(*TEXTS)
    desk.run("--provider", "userbot", "--pack", "10", "--max-tokens", "1")
    assert (server.statuses, desk.answers()) == ({200: 1}, dict.fromkeys(ANSWERS, "bla "))
