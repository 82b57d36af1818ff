"""Every example runs, and so does every snippet in the README and the docs.

A block fenced as `python` is a whole program, or a file of tests. One fenced as `py` is a fragment,
which need only compile.
"""

import ast
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NO_429 = r"429s from the server: 0"

# Each pattern must match a whole line of the example's output.
EXPECTED = {
    "backresto_history.py": [r"40,000 records in 400 requests, .*", NO_429],
    "chat.py": [
        r".* of 60,000 tokens per 1 s.*",
        r"150 answers used ([7-9]\d|1\d\d),\d{3} tokens, .*",
        NO_429,
    ],
    "fastapi_workers.py": [r"2 workers answered \d+ \+ \d+ questions, .*", NO_429],
    "from_aiolimiter.py": [
        r"aiolimiter: \d+ of 35 answered, [1-9]\d* refused",
        r"Limiter: 35 of 35 answered, 0 refused",
        r"Session: 35 of 35 answered, 0 refused",
    ],
    "index_documents.py": [
        r"First run: 3,000 chunks in \d+ requests",
        r"After an edit: 1 chunk sent, 2,999 from the cache",
        NO_429,
    ],
    "job_webhook.py": [r"12 jobs completed, at most [2-5] at once", r"Polls: 0", NO_429],
    "openai_sdk.py": [r"30 answers at 20 a minute, and a stream of [1-9]\d* words", NO_429],
    "render_jobs.py": [r".* 30/30", r"30 jobs rendered, at most [2-5] at once", NO_429],
    "streaming_service.py": [
        r"5 of 5 visitors streamed a whole reply",
        r"\d+ of 60 visitors got 503 with Retry-After: [1-9]",
        r"The backfill classified 50 tickets",
        NO_429,
    ],
}

FENCE = re.compile(
    r"^(?P<indent> *)```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^(?P=indent)```", re.M | re.S
)


def blocks(language):
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        for match in FENCE.finditer(text):
            if match["language"] == language:
                line = text.count("\n", 0, match.start()) + 1
                yield pytest.param(textwrap.dedent(match["code"]), id=f"{page.name}:{line}")


def run(folder, *arguments):
    """Python's output, on both streams, from a run that succeeded and left nothing behind."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env.pop("FORCE_COLOR", None)
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=env | {"PYTHONUTF8": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=90,
    )
    assert result.returncode == 0, result.stdout
    assert not re.search("Traceback|Unclosed|never awaited", result.stdout), result.stdout
    return result.stdout


@pytest.mark.parametrize("name", sorted({*EXPECTED, *(p.name for p in ROOT.glob("examples/*.py"))}))
def test_example(name, tmp_path):
    output = run(tmp_path, ROOT / "examples" / name)
    lines = [line.strip() for line in output.splitlines()]
    for pattern in EXPECTED[name]:
        assert any(re.fullmatch(pattern, line) for line in lines), f"no {pattern} in:\n{output}"


@pytest.mark.parametrize("code", list(blocks("python")))
def test_snippet_runs(code, tmp_path):
    file = tmp_path / "snippet.py"
    file.write_text(code, encoding="utf-8")
    if re.search(r"^(async )?def test_", code, re.M):
        summary = run(tmp_path, "-m", "pytest", "-q", file).splitlines()[-1]
        assert re.match(r"\d+ passed", summary), summary
    else:
        run(tmp_path, file)


@pytest.mark.parametrize("code", list(blocks("py")))
def test_fragment_compiles(code):
    assert compile(code, "<fragment>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
