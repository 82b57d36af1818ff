"""Measure aiosluice beside other limiters, and print the tables of docs/performance.md."""

import argparse
import importlib
import math
import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

from .common import PEERS, installed

SECTIONS = (
    "quota",
    "real_limiters",
    "fitting",
    "estimate",
    "cpu",
    "session",
    "reuse",
    "stores",
    "tenants",
    "pools",
)
OTHERS = ("httpx2", "botocore", "langchain-openai", "batched", "litellm")
PAGE = Path(__file__).parent.parent / "docs" / "performance.md"


def positive(kind):
    def number(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--write", action="store_true", help="rewrite the page's tables and chart")
    parser.add_argument("--page", type=Path, default=PAGE, help="the page that --write rewrites")

    def option(name, default, text):
        kind = positive(type(default))
        parser.add_argument(name, type=kind, default=default, help=f"{text} (default: {default})")

    option("--requests", 500, "quota, stores: the chat API's requests a window")
    option("--tokens", 60_000, "quota, stores: the chat API's tokens a window")
    option("--per", 60, "quota, stores: whole seconds in a window")
    option("--windows", 3, "quota, stores: windows to run for")
    option("--max-tokens", 1000, "quota: the max_tokens of a chat call that sets one")
    option("--prompt-chars", 1200, "quota, stores: characters in a prompt")
    option("--seconds", 60, "real_limiters: seconds to run for")
    option("--callers", 50, "quota, real_limiters, stores: concurrent callers")
    option("--latency", 0.05, "quota, reuse, stores: mean seconds each way, for a window of 60 s")
    option("--seed", 1, "estimate, reuse: chooses the prompts, the answers and the delays")
    option("--rounds", 5, "cpu, session, reuse, stores: rounds to take the best of")
    option("--scale", 1.0, "cpu, session, reuse, stores: multiplies the number of calls timed")
    parser.add_argument(
        "--processes", type=positive(int), nargs="+", default=[4, 16], help="stores (default: 4 16)"
    )
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"no section {unknown[0]!r}: choose from {', '.join(SECTIONS)}")
    options.sections = options.sections or SECTIONS
    for name in options.sections if options.write else ():
        if not (options.page.is_file() and block(name).search(options.page.read_text("utf-8"))):
            parser.error(f"--write needs <!-- {name} --> and <!-- /{name} --> in {options.page}")
    return options


def block(name):
    return re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- /{name} -->)", re.DOTALL)


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    packages = ["aiosluice", "aiohttp", *filter(installed, [*OTHERS, *PEERS])]
    return (
        f"Measured on {model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"{platform.system()}, {platform.python_implementation()} {platform.python_version()}; "
        f"{', '.join(f'{name} {version(name)}' for name in packages)}."
    )


def main(arguments=None):
    options = parse(arguments)
    notes = [machine()]
    for name in PEERS:
        if not installed(name):
            old = name == "token-throttle" and sys.version_info < (3, 12)
            notes += [
                f"{name} is left out: it {'needs Python 3.12' if old else 'is not installed'}."
            ]
    print(*notes, sep="\n", flush=True)
    for name in options.sections:
        print(f"\n## {name}\n", flush=True)
        parts = []
        for part in importlib.import_module(f"{__package__}.{name}").run(options):
            parts.append(part)
            print(part, end="\n\n", flush=True)
        if options.write:
            page = options.page.read_text("utf-8")
            start, end = block(name).search(page).span()
            text = "\n\n".join([*parts, " ".join(notes)])
            options.page.write_text(f"{page[:start]}\n{text}\n\n{page[end:]}", "utf-8")


if __name__ == "__main__":
    main()
