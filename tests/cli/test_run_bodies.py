"""What `aiosluice run` sends: the options that shape a call, and other tools' files."""

import json

import pytest

from aiosluice.cli.run import json_input, text

USER = {"role": "user", "content": "a"}
CHAT = {"model": "m", "messages": [USER]}


@pytest.fixture(autouse=True)
def any_reply(desk):
    desk.reply = lambda body: {"ok": 1}


@pytest.mark.parametrize(
    ("options", "body"),
    [
        (
            "--provider openai",
            CHAT
            | {"messages": [{"role": "system", "content": "s"}, USER]}
            | {"top_p": 0.5, "max_completion_tokens": 7},
        ),
        (
            "--provider anthropic --path /v1/messages",
            CHAT | {"system": "s", "top_p": 0.5, "max_tokens": 7},
        ),
        (
            "--provider openai --path /v1/responses",
            {"model": "m", "input": "a", "instructions": "s", "top_p": 0.5, "max_output_tokens": 7},
        ),
        (
            "--provider gemini",
            {
                "contents": [{"role": "user", "parts": [{"text": "a"}]}],
                "systemInstruction": {"parts": [{"text": "s"}]},
                "generationConfig": {"topP": 0.5, "maxOutputTokens": 7},
            },
        ),
    ],
)
def test_system_and_set_take_the_providers_form(desk, options, body):
    desk.texts("a")
    desk.run(*options.split(), "--system", "s", "--set", "top_p=0.5", "--set", "max_tokens=7")
    assert desk.bodies == [body]


def test_set_replaces_a_rows_own_field_and_system_comes_before_its_own(desk):
    desk.jsonl({"messages": [{"role": "system", "content": "own"}], "a": {"b": 1, "c": 1}})
    desk.run("--path", "/p", "--system", "s", "--set", 'a.b="x=y"', source="in.jsonl")
    messages = [{"role": "system", "content": "s\n\nown"}]
    assert desk.bodies == [{"messages": messages, "a": {"b": "x=y", "c": 1}}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--set effort=low", """--set 'effort="low"'"""),
        ("--set a=NaN", "is not JSON"),
        ("--set seed", "is not NAME=VALUE"),
        ("--set stream=true", 'remove "stream"'),
        ("--system s --path /v1/embeddings", "leave out --system"),
        ("--sheet One", "applies to .xlsx"),
    ],
)
def test_options_that_cannot_apply_are_refused(desk, options, message):
    desk.texts("a")
    assert message in desk.run(*options.split(), status=2)


def test_anthropics_batch_rows_are_unwrapped(desk):
    desk.jsonl({"custom_id": "a", "params": CHAT})
    assert "First: a POST /v1/messages" in desk.run("--dry-run", source="in.jsonl")
    desk.run(source="in.jsonl")
    assert (desk.bodies, desk.lines()[0]["custom_id"]) == ([CHAT], "a")


@pytest.mark.parametrize(
    ("options", "tag", "is_sent"),
    [
        ("--provider openai --path /v1/embeddings", {"order": "7"}, False),
        ("--provider openai --path /v1/chat/completions", {"order": "7"}, True),
        ("--provider openai --path /v1/chat/completions", {"order": 7, "response": {}}, False),
        ("--provider userbot --path /v1/chat/completions", {"order": "7"}, False),
        ("--provider anthropic --path /v1/messages", {"order": "7"}, False),
        ("--provider anthropic --path /v1/messages", {"user_id": "7"}, True),
    ],
)
def test_metadata_is_kept_and_sent_only_where_it_is_taken(desk, options, tag, is_sent):
    for metadata in (tag, "edited"):
        desk.jsonl(CHAT | {"metadata": metadata})
        said = desk.run(*options.split(), source="in.jsonl")
        assert ("It is not sent" in said) != (is_sent and metadata is tag)
        assert [line["metadata"] for line in desk.lines()] == [metadata]
        assert desk.bodies == [CHAT | {"metadata": tag} if is_sent else CHAT]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_read_in_pieces(desk, monkeypatch, indent):
    monkeypatch.setattr(text, "PIECE", 7)
    monkeypatch.setattr(json_input, "PIECE", 7)
    rows = [{"n": n, "text": '], "è\ufeff' * n, "big": 10**30} for n in range(9)]
    desk.write("in.json", "\n " + json.dumps(rows, indent=indent, ensure_ascii=False), "utf-8-sig")
    desk.run("--path", "/p", "--concurrency", "1", source="in.json")
    assert desk.bodies == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"a": 1},\n{"a": }\n]', "line 3: not one whole JSON array"),
        ('[{"a": 1}\n{"a": 2}]', "line 2: not one whole JSON array (Expecting ','"),
        ('[{"a": 1},', "not one whole JSON array"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: not one whole JSON array (more follows"),
        ('[{"a": 1},\n3]', "line 2: not a JSON object"),
        ("[]", "has no rows"),
    ],
)
def test_a_bad_array_is_named(desk, content, message):
    desk.write("in.json", content)
    assert message in desk.run("--path", "/p", source="in.json", status=2)


@pytest.mark.parametrize("row", [{"params": CHAT}, {"url": "/v1/chat/completions", "body": CHAT}])
def test_metadata_beside_a_batch_rows_body_is_kept_and_not_sent(desk, row):
    desk.jsonl({"custom_id": "a", "metadata": {"user_id": "7"}} | row)
    desk.run(source="in.jsonl")
    assert (desk.bodies, desk.lines()[0]["metadata"]) == ([CHAT], {"user_id": "7"})
