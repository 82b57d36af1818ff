"""Which replies `aiosluice run` saves, and that it writes each one whole and without the key."""

import json
from base64 import b64decode
from collections import Counter
from decimal import Decimal
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import support
from aiohttp import web
from click.testing import CliRunner

from aiosluice.cli import cli
from aiosluice.providers import Retry

SAVED, REFUSED, UNKNOWN = None, "refused", "outcome_unknown"
JSON, TEXT = "application/json", "text/plain"
KEY = "nsk-test/0123456789"
PAGE = b"<!DOCTYPE html>\n<html><body>Log in</body></html>"


def send(body=b"", kind=JSON, status=200, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers |= {"Content-Type": kind, "retry-after-ms": "1"}
    return lambda request: web.Response(body=data, status=status, headers=headers)


def redirect(status):
    return send(status=status, Location="?redirected")


@pytest.fixture
def run(tmp_path, serve, monkeypatch):
    """Run rows, each named and given its replies in turn. The last reply is repeated."""
    delay = Retry.delay
    monkeypatch.setattr(Retry, "delay", lambda *arguments: delay(*arguments) / 1000)

    def run(rows, *options, method="POST", key=KEY, times=1):
        seen, output = Counter(), tmp_path / "out"

        def handle(request, _):
            name = request.path[1:]
            seen[name] += 1
            return rows[name][min(seen[name], len(rows[name])) - 1](request)

        calls = [{"custom_id": n, "method": method, "url": f"/{n}", "body": {}} for n in rows]
        (tmp_path / "in").write_text("\n".join(map(json.dumps, calls)))
        url = serve(support.serve(handle)).url
        command = ["run", str(tmp_path / "in"), "-o", str(output), "--base-url", url]
        for _ in range(times):
            result = CliRunner(env={"AIOSLUICE_API_KEY": key}).invoke(
                cli, [*command, "--requests", "9999", *options], catch_exceptions=False
            )
        said = result.output
        text = output.read_text(encoding="ascii")
        lines = {strict(line)["custom_id"]: line for line in text.splitlines()}
        errors = {name: strict(line)["error"] for name, line in lines.items()}
        codes = {name: error and error["code"] for name, error in errors.items()}
        assert result.exit_code == any(codes.values()), said
        return SimpleNamespace(lines=lines, codes=codes, seen=seen, written=text + said)

    return run


def strict(line):
    return json.loads(line, parse_constant=pytest.fail, parse_float=Decimal)


def body(line):
    return strict(line)["response"]["body"]


def original(line):
    """The reply's bytes, recovered as the docs say."""
    response = json.loads(line)["response"]
    if "body_base64" in response:
        return b64decode(response["body_base64"])
    return line.partition('"body": ')[2].rpartition('}, "error": ')[0].encode()


def test_an_answer_is_saved_byte_for_byte_on_a_line_of_strict_json(run):
    digits = "0.12345678901234567890123"
    answers = {
        "compact": (b'{"a":[1,2.50]}', JSON, {"a": [1, 2.5]}),
        "numbers": (f"[1e999, {digits}]".encode(), JSON, [Decimal("1e999"), Decimal(digits)]),
        "nan": (b'[NaN, -Infinity, "\\" NaN"]', JSON, [None, None, '" NaN']),
        "twice": (b'{"a": 1, "a": 2}', JSON, {"a": 2}),
        "surrogate": (b'["\\ud83d"]', JSON, ["\ud83d"]),
        "pretty": (b'{\r\n  "a": "b\\n  c"\n}\n', JSON, {"a": "b\n  c"}),
        "bom": (b'\xef\xbb\xbf{"a": 1}', JSON, {"a": 1}),
        "unicode": ('["é\u2028😀\ufffd"]'.encode(), JSON, ["é\u2028😀\ufffd"]),
        "latin": ('["é"]'.encode("latin-1"), f"{JSON}; charset=iso-8859-1", ["é"]),
        "wide": ('["é"]'.encode("utf-16"), f"{JSON}; charset=utf-16", ["é"]),
        "mislabelled": (b'{"a": "<html>"}', "text/html", {"a": "<html>"}),
        "text": (b"[Music] Hello\n", TEXT, "[Music] Hello\n"),
        "lines": (b'{"a":1}\n{"a":2}', "application/x-ndjson", '{"a":1}\n{"a":2}'),
        "undeclared": (b"perch\xe9", TEXT, None),
        "audio": (bytes(range(256)), "audio/mpeg", None),
    }
    result = run({name: [send(*case[:2])] for name, case in answers.items()}, times=2)
    assert (result.codes, result.seen) == (dict.fromkeys(answers), dict.fromkeys(answers, 1))
    for name, (data, _, parsed) in answers.items():
        assert (original(result.lines[name]), body(result.lines[name])) == (data, parsed)
    assert "body_base64" not in result.lines["compact"]


def test_only_real_answers_are_saved_and_only_refusals_are_sent_again(run):
    limited = {"error": {"code": 429, "message": "Slow down"}}
    cases = [
        (REFUSED, send(limited)),
        (REFUSED, send([limited])),
        (REFUSED, send({"id": "a", "model": "m", "user_id": "u", "choices": [], **limited})),
        (REFUSED, send({"type": "error", "error": {"type": "overloaded_error"}})),
        (REFUSED, send({"object": "error", "message": "Too long", "code": 400})),
        (UNKNOWN, send({"error": "The model timed out"})),
        (UNKNOWN, send({"error": {"code": 502}})),
        (UNKNOWN, send({**limited, "usage": {"total_tokens": 9}})),
        (UNKNOWN, send({"data": None, "errors": [{"message": "Oops"}]})),
        (UNKNOWN, send({"object": "response", "status": "failed", "top_p": 1})),
        (SAVED, send({"id": "a", "error": None})),
        (SAVED, send({"choices": [{"text": "Hi"}], **limited})),
        (SAVED, send({"message": {"content": "Hi"}, **limited})),
        (SAVED, send({"count": 0, **limited})),
        (SAVED, send([limited, {"text": "Hi"}])),
        (SAVED, send({"error": 0.25})),
        (SAVED, send([])),
        (REFUSED, send(b"Please log in", "text/html")),
        (REFUSED, send(PAGE, JSON)),
        (REFUSED, send(b"\n<!-- caf\xe9 -->" + PAGE, TEXT)),
        (UNKNOWN, send(b'{"choices": [{"te')),
        (UNKNOWN, send(b'{"choices": [{"te', TEXT)),
        (UNKNOWN, send(b'{"text": "perch\xe9"}')),
        (UNKNOWN, send(b"")),
        (UNKNOWN, send(b" \n", TEXT)),
        (UNKNOWN, send(b"null")),
        (SAVED, send(status=204)),
        (REFUSED, send(status=501)),
        (REFUSED, send(status=505)),
        *[(UNKNOWN, send(PAGE, "text/html", status)) for status in (507, 520, 524, 599)],
    ]
    result = run({str(n): [reply] for n, (_, reply) in enumerate(cases)}, times=2)
    assert result.codes == {str(n): code for n, (code, _) in enumerate(cases)}
    assert result.seen == {str(n): 1 + (code == REFUSED) for n, (code, _) in enumerate(cases)}


def test_a_redirect_is_saved_only_if_it_leads_to_the_answer(run):
    cases = {
        "moved": (SAVED, redirect(307), send({"a": 1})),
        "result": (SAVED, redirect(303), send({"a": 1})),
        "login": (REFUSED, redirect(302), send(PAGE, "text/html")),
        "moved-and-refused": (REFUSED, redirect(307), send(status=400)),
        "json-login": (UNKNOWN, redirect(302), send({"login": "/sso"})),
        "text-login": (UNKNOWN, redirect(303), send(b"Log in", TEXT)),
        "result-lost": (UNKNOWN, redirect(303), send(status=404)),
        "result-unavailable": (UNKNOWN, redirect(303), send(status=503)),
    }
    result = run({name: case[1:] for name, case in cases.items()})
    assert result.codes == {name: case[0] for name, case in cases.items()}


@pytest.mark.parametrize(
    ("method", "options", "statuses", "code"),
    [
        ("PUT", [], [504], UNKNOWN),
        ("PUT", [], [504, 503], UNKNOWN),
        ("PUT", [], [504, 400], UNKNOWN),
        ("PUT", [], [504, 200], SAVED),
        ("PUT", [], [503, 503, 503, 503, None], UNKNOWN),
        ("POST", [], [503], REFUSED),
        ("POST", ["--provider", "openai"], [524], UNKNOWN),
        ("POST", ["--provider", "openai"], [500, 429], UNKNOWN),
        ("POST", ["--provider", "anthropic"], [529], REFUSED),
    ],
)
def test_a_row_is_unknown_if_any_attempt_may_have_run(run, method, options, statuses, code):
    replies = [send({}, status=status) if status else support.hang_up for status in statuses]
    assert run({"a": replies}, *options, method=method).codes == {"a": code}


def test_the_key_is_hidden_however_the_body_spells_it(run):
    echo = f'{{"key": "{KEY}"}}'
    rows = {
        "plain": send(echo.encode(), **{"x-request-id": KEY}),
        "pretty": send(f"{echo}\n".encode()),
        "escaped": send(echo.replace("/", "\\/").replace("-", "\\u002D").encode(), status=400),
        "quoted": send(echo.replace(KEY, quote(KEY, safe="")).encode()),
        "wide": send(echo.encode("utf-16"), f"{JSON}; charset=utf-16"),
        "binary": send(b"\xff" + KEY.encode() + KEY.encode("utf-16-le"), "audio/wav"),
        "lookalike": send(["\n" + KEY[1:]]),
    }
    result = run({name: [reply] for name, reply in rows.items()})
    assert body(result.lines.pop("lookalike")) == ["\n" + KEY[1:]]
    assert result.written.count("0123456789") == 1
    assert original(result.lines.pop("binary")) == b"\xff" + b"*" * (3 * len(KEY) - 1) + b"\0"
    for line in result.lines.values():
        assert body(line) == json.loads(original(line)) == {"key": "[API key]"}


@pytest.mark.parametrize("key", ["aiosluice", "response", "1234.5678"])
def test_hiding_a_key_never_damages_the_line(run, key):
    result = run({"a": [send([1234.5678, key])]}, key=key, times=2)
    assert (body(result.lines["a"]), result.seen) == ([Decimal("1234.5678"), "[API key]"], {"a": 1})
