"""`run` with each preset. These are dry runs, so nothing is sent."""

import json

import pytest
from click.testing import CliRunner

from aiosluice.cli.run import PRESETS, run

LOCAL = "--base-url http://127.0.0.1"
MESSAGES = {"messages": [{"role": "user", "content": "Ciao"}]}
CONTENTS = {"contents": [{"role": "user", "parts": [{"text": "Ciao"}]}]}


@pytest.fixture
def dry_run(tmp_path):
    (source := tmp_path / "in.csv").write_text("text\nCiao\n")
    command = [str(source), "--dry-run", "--prompt", "{text}"]
    return lambda options: CliRunner().invoke(run, [*command, *options.split()])


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_takes_a_limit(dry_run, name):
    assert dry_run(f"--provider {name} --requests 90 --model m {LOCAL}").exit_code == 0


def test_the_presets_base_url_is_shown(dry_run):
    result = dry_run("--provider groq --model m")
    assert result.exit_code == 0
    assert "Base URL: https://api.groq.com/openai\n" in result.output


@pytest.mark.parametrize(
    ("options", "path", "body"),
    [
        (
            "gemini --model models/flash --max-tokens 7",
            "/v1beta/models/flash:generateContent",
            {**CONTENTS, "generationConfig": {"maxOutputTokens": 7}},
        ),
        ("gemini --path", "/v1/models/flash:generateContent", CONTENTS),
        ("gemini --path", "/v1/models/e:embedContent", {"content": {"parts": [{"text": "Ciao"}]}}),
        ("gemini --model m --path", "/v1beta/interactions", {"input": "Ciao", "model": "m"}),
        ("gemini --model m --path", "/v1beta/openai/chat/completions", {**MESSAGES, "model": "m"}),
        ("azure-openai --model m", "/openai/v1/chat/completions", {**MESSAGES, "model": "m"}),
        ("azure-openai --path", "/openai/deployments/d/chat/completions?api-version=1", MESSAGES),
    ],
)
def test_a_csv_row_takes_the_shape_that_its_path_reads(dry_run, options, path, body):
    result = dry_run(f"{LOCAL} --provider {options} {path * options.endswith('--path')}")
    first = result.output.partition("First: row-1 POST ")[2].splitlines()[0]
    assert (first.split()[0], json.loads(first.split()[1])) == (path, body)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--model m", "Missing option '--base-url'."),
        ("--provider azure-openai --model m", "azure-openai has none of its own"),
        (f"--provider gemini {LOCAL}", "needs --model"),
        (f"--provider gemini {LOCAL} --path /v1/models/m:predict", "cannot be sent to :predict"),
        (f"--provider github {LOCAL} --tokens 5", "--tokens does not apply"),
    ],
)
def test_refusals(dry_run, options, reason):
    result = dry_run(options)
    assert result.exit_code == 2
    assert reason in result.output
