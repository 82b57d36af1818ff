"""What users see of the package: its names, their help, and their types."""

import importlib
import inspect
import re
import subprocess
import sys

import pytest

MODULES = [
    "",
    ".providers",
    ".errors",
    ".httpx",
    ".httpx2",
    ".otel",
    ".stores.redis",
    ".stores.sqlite",
    ".testing",
]

MISTAKES = """
from aiosluice import Limiter, Rate, Session, providers

async def main() -> None:
    api = Session(providers.userbot(), "url", api_key="k", headers={"a": "b"})
    await api.post("/", json={}, max_wait=2, params={"a": 1}, cost={"points": 3})
    await api.submit("/", poll="/{id}", json={}, id_field="ref", active=["queued"])
    providers.samsa(id_field="ref")
    one: list[float] = await api.embed("a", model="e", tenant="t", cache=False)
    many: list[list[float]] = await api.embed(["a"], model="e", max_wait=2)
    await api.embed("a", model="e", dimensions=3)  # wrong
    await api.fetch("/", jsn={})  # wrong
    await api.post("/", max_wiat=2)  # wrong
    await api.get("/", max_wait="2")  # wrong
    await api.submit("/", poll="/{id}", dedline=1)  # wrong
    await api.attach("1", poll="/{id}", json={})  # wrong
    Session(providers.userbot(), "url", apikey="k")  # wrong
    providers.samsa(id_feild="ref")  # wrong
    Limiter(Rate(1)).reserve().close()  # wrong
    with Limiter(Rate(1)) as permit:
        permit.settle(tokens=Limiter(Rate(1))(len)("abc"))
        permit.settle(tokens=Limiter(Rate(1))(repr)("abc"))  # wrong
"""


def test_mypy_catches_mistyped_options_and_nothing_else(tmp_path):
    (tmp_path / "program.py").write_text(MISTAKES)
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    wrong = {n for n, line in enumerate(MISTAKES.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program.py:(\d+): error", output))) == wrong, output


def public_callables(module):
    for name in module.__all__:
        found = getattr(module, name)
        if inspect.isfunction(found) or inspect.isclass(found):
            yield name, found
        for member, value in inspect.getmembers(found) if inspect.isclass(found) else ():
            function = value.fget if isinstance(value, property) else value
            ours = inspect.isfunction(function) and function.__module__.startswith("aiosluice")
            if ours and not member.startswith("_"):
                yield f"{name}.{member}", value


@pytest.mark.parametrize("path", MODULES)
def test_everything_public_has_a_docstring(path):
    found = dict(public_callables(importlib.import_module(f"aiosluice{path}")))
    assert found
    made_up = re.compile(r"$|\w+\(")  # dataclasses and named tuples get their signature for one
    assert [
        name for name, value in found.items() if made_up.match(inspect.getdoc(value) or "")
    ] == []
