"""The benchmark suite runs, at tiny sizes. Nothing here depends on speed."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
TABLES = {
    "quota": 6,
    "real_limiters": 1,
    "fitting": 1,
    "estimate": 1,
    "cpu": 6,
    "session": 2,
    "reuse": 3,
    "stores": 3,
    "tenants": 3,
    "pools": 2,
    "run": 2,
}
TINY = "--per 1 --windows 1 --requests 10 --callers 2 --processes 2 --scale 0.002 --rounds 1"
TINY += " --seconds 1"


def test_every_section_rewrites_its_tables_and_nothing_else(tmp_path):
    page = Path(shutil.copy(ROOT / "docs" / "performance.md", tmp_path))
    generated = re.compile(rf"<!-- ({'|'.join(TABLES)}) -->\n(.*?)<!-- /\1 -->", re.DOTALL)
    prose = generated.sub(r"<!-- \1 -->\nstale\n<!-- /\1 -->", page.read_text("utf-8"))
    page.write_text(prose, "utf-8")

    command = [sys.executable, "-m", "benchmarks", *TINY.split(), "--write", "--page", page]
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}  # The tests download no tokenizer.
    run = subprocess.run(command, cwd=ROOT, env=offline, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    text = page.read_text("utf-8")
    assert generated.sub(r"<!-- \1 -->\nstale\n<!-- /\1 -->", text) == prose
    sections = dict(generated.findall(text))
    tables = TABLES | {"estimate": int("section is left out" not in sections["estimate"])}
    assert {name: body.count("\n| --- ") for name, body in sections.items()} == tables
    assert all("Measured on" in body and "stale" not in body for body in sections.values())
    assert page.with_suffix(".svg").exists() == bool(find_spec("matplotlib"))
    for peer in "aiolimiter", "pyrate-limiter", "limits", "token-throttle":
        assert (f"| {peer} |" in sections["quota"]) != (f"{peer} is left out" in sections["quota"])

    lost = r"% \| \d+ \| (\d+) \|\n"  # on so short a window, a stall can draw a 429
    assert re.findall(rf"\| aiosluice.*{lost}", sections["quota"]) == ["0"] * 5
    assert set(re.findall(lost, sections["stores"])) == {"0"}
    told = r"\| \d+% / [\d.]+% / (\d+) \|.*"
    assert set(re.findall(told, sections["real_limiters"])) == {"0"}
