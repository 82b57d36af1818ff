"""`aiosluice run`: from a file to calls, and the forecast of --dry-run. No server is needed."""

import json
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from aiosluice.cli import cli
from aiosluice.cli.run.inputs import Calls
from aiosluice.cli.run.recipe import Recipe
from aiosluice.cli.run.table import Table
from aiosluice.providers import Tokens

ROOT = Path(__file__).parents[2]
BASE = "http://127.0.0.1:9"  # never contacted
CSV = ["--model", "m", "--prompt", "{text}"]


def read(path, prompt=None, *, id_column=None, header_line=None, encoding="utf-8", url=None):
    table = prompt and Table(prompt, id_column, header_line, skip_empty=True)
    recipe = Recipe(BASE, url, "m", 20, Tokens(), table)
    with closing(Calls(recipe, lambda *_, **__: None)) as calls:
        calls.read(path, encoding)
        return list(calls)


def prompts(calls):
    return [json.loads(call.body)["messages"][0]["content"] for call in calls]


def batch(custom_id="a", url="/v1/chat/completions", **body):
    body = {"model": "m", "messages": [{"role": "user", "content": "x" * 400}], **body}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}) + "\n"


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "in").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "in"

    return write


def dry_run(path, *options, provider=("--provider", "userbot")):
    arguments = ["run", str(path), "--dry-run", "--base-url", BASE, *provider, *options]
    return CliRunner().invoke(cli, arguments, catch_exceptions=False)


def test_italian_excel_gives_the_same_calls_as_a_clean_file(file):
    clean = read(ROOT / "examples/reviews.csv", "{product}: {text}", id_column="id")
    excel = ROOT / "tests/data/reviews-excel-it.csv"
    assert read(excel, "{product}: {text}", id_column="id") == clean
    ansi = file(excel.read_bytes().decode("utf-8-sig").encode("cp1252"))
    assert read(ansi, "{product}: {text}", id_column="id", encoding="cp1252") == clean
    assert [call.custom_id for call in clean] == [f"r{n}" for n in range(1, 9)]
    assert prompts(clean)[3] == 'Tostapane: Lo chiamano "silenzioso": non lo è.'
    assert prompts(clean)[5] == "Frullatore: Pro: leggero.\nContro: perde dal coperchio."


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('text\nbuono, ma caro\nsì; no\n"a ""b"""\n', ["buono, ma caro", "sì; no", 'a "b"']),
        ("Text;;\n\nid;text;n\n1;a,b;2\n", ["a,b"]),
        ("sep=;\nid;text\n1;a\n", ["a"]),
        ("id\ttext\r1\ta\r", ["a"]),
        ("id,text,note\n1,a\nid,text,note\n2,,x\n3,b,\n", ["a", "b"]),
        ('id,text,n\n1,a,2\nTotal,b,3\nTOTALE,,"1.234,5"\n', ["a", "b"]),
        ("id,text\n1,text\n2," + "x" * 200_000, ["text", "x" * 200_000]),
    ],
    ids=["lone column", "title like a name", "sep line", "tabs", "ragged", "totals", "long cell"],
)
def test_layouts(file, content, expected):
    assert prompts(read(file(content), "{text}")) == expected


def test_header_line_settles_a_doubt(file):
    path = file("text\ngood, text, bad\nfine\n")
    assert "Line 1 or line 2 is the header" in dry_run(path, *CSV).output
    assert prompts(read(path, "{text}", header_line=1)) == ["good, text, bad", "fine"]


def test_cells_are_never_templates(file):
    path = file("a,b.c\n{b.c} {0.__class__} \\1 %s,{{x}}\n")
    assert prompts(read(path, '{{"k": {a}}} {b.c}')) == ['{"k": {b.c} {0.__class__} \\1 %s} {{x}}']


def test_bare_bodies_take_what_they_lack_from_the_options(file):
    path = file('{"input": "a"}\n\n{"custom_id": 7, "model": "x", "max_tokens": "1"}\n')
    assert [call[1:5] for call in read(path, url="/v1/responses")] == [
        ("row-1", "POST", "/v1/responses", b'{"input":"a","model":"m","max_output_tokens":20}'),
        ("7", "POST", "/v1/responses", b'{"model":"x","max_tokens":1}'),
    ]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text\nok\ncaffè\n".encode("cp1252"), CSV, "line 3 is not utf-8 text"),
        ("text\ncaffè\n".encode("cp1252"), CSV, "--encoding cp1252"),
        ("text\nok\n".encode("utf-16"), CSV, "--encoding utf-16"),
        ("text\nok\n", [*CSV, "--encoding", "klingon"], "unknown encoding: klingon"),
        ("Titolo\nid;testo\n1;a\n", CSV, "'text'.\nThe likeliest header is line 2: id, testo"),
        ("text,Text\na,b\n", CSV, "line 1: more than one column is named 'text'"),
        ('id,text\n1,"a\nb"\n2,c,d\n', CSV, "line 4: more cells than the header"),
        ('id,text\n1,a\n2,"b\n3,c\n', CSV, "line 3: misplaced or unclosed quote"),
        ("id,text\n1,a\n2,\n", CSV, "line 3: nothing in {text}; --skip-empty"),
        (
            "id,text\n1,a\n1,b\n",
            [*CSV, "--id-column", "id"],
            "line 3: the id '1' is also on line 2",
        ),
        ("text\n", CSV, "has no rows"),
        ("text\na\n", ["--model", "m", "--prompt", "Hello"], "--prompt names no column"),
        ("text\na\n", ["--prompt", "{text}"], "needs --model"),
        (
            "id,text\n",
            [],
            "line 1: not one whole JSON object (Expecting value); CSV needs --prompt",
        ),
        (batch() + "\n" + batch(), [], "line 3: the id 'a' is also on line 1"),
        (batch() + "[1]\n" + batch(None), [], "line 2: not a JSON object\nline 3: the id"),
        ('{"model": "m"}\n', [], "line 1: no url; bare bodies need --path"),
        (batch(stream=True), [], 'line 1: answers are saved whole: remove "stream"'),
        (batch(temperature=float("nan")), [], "line 1: Out of range float"),
        (batch(max_tokens=70_000), [], "line 1: needs 70,0"),
        (batch(url="http://127.0.0.1:8/v1"), [], "line 1: the url"),
        (batch(url="//127.0.0.1:8/v1"), [], "line 1: the url"),
        (batch(url=BASE + "@127.0.0.1:8/v1"), [], "line 1: the url"),
        (batch(url="/\x1b[2J"), [], r"the url '/\x1b[2J'"),
        ("oops\n" * 1000, [], "The first 20:"),
        ("x" * 32_000_001, [], "line 1 is longer than 32,000,000 characters"),
        (batch(), ["--provider", "samsa", "--tokens", "5"], "--tokens does not apply"),
        (batch(), ["--provider", "openai", "--fit-max-tokens"], "--fit-max-tokens does not apply"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input_is_named(file, content, options, message):
    result = dry_run(file(content), *options)
    assert message in result.output
    assert "Nothing was sent." in result.output
    assert result.exit_code == 2


def test_text_reaches_the_terminal_as_text(file):
    result = dry_run(file(batch("[red]\x1b[2J\u202e")))
    assert r"First: [red]\x1b[2J\u202e POST" in result.output


def test_dry_run_names_the_binding_limit_and_the_time(file):
    path = file("".join(batch(n, max_tokens=100) for n in range(1000)))
    by_requests = dry_run(path, "--requests", "50").output
    assert "Calls: 1,000\n" in by_requests
    assert "Binding limit: 50 requests per 60 s for m\nExpected time: 19 min" in by_requests
    assert (
        "Binding limit: 60,000 tokens per 60 s for m\nExpected time: 3 min" in dry_run(path).output
    )
    generic = dry_run(path, "--requests", "100", "--per", "10", provider=()).output
    assert "Binding limit: 100 requests per 10 s" in generic
    assert "Expected time: 95 s" in generic


def test_dry_run_says_what_max_tokens_would_save(file):
    path = file("".join(map(batch, range(1000))))
    assert "Expected time: 5 min" in dry_run(path, "--fit-max-tokens").output
    output = dry_run(path).output
    assert "Expected time: 27 min" in output
    assert "--max-tokens 256 would reserve 16,128,000 fewer tokens and take 5 min" in output
