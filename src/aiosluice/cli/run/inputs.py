"""The input file as calls: read once, checked whole, and kept aside for sending."""

import csv
import hashlib
import json
import re
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from yarl import URL

from ...errors import NeverFits
from ...providers import Tokens
from ...providers._endpoints import CEILINGS, field_at, with_field
from .bodies import body_maker, chat_path
from .messages import Refusal
from .table import Table

LONGEST_LINE = 32_000_000  # characters; just above the largest request body that Userbot takes
MOST_FAULTS = 20
METHODS = ("POST", "GET", "PUT", "PATCH", "DELETE")
SELECT = "SELECT rowid, custom_id, method, url, body FROM calls"
UNDECODED = re.compile("[\udc80-\udcff]")

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Call(NamedTuple):
    row: int  # its place among the calls, from 1
    custom_id: str
    method: str
    url: str
    body: bytes | None


@dataclass(frozen=True)
class Recipe:
    """How rows become calls."""

    base_url: str
    path: str | None
    model: str | None
    max_tokens: int | None
    rules: Tokens  # where the provider keeps the model and the ceiling
    table: Table | None  # None for JSON Lines
    preset: str | None = None


class Calls:
    """Every call of a file, in a temporary database.

    So memory stays flat, and what is sent is what was checked, even if the file is then edited.
    `fingerprint` stands for the calls, not for how the file spelled them.
    """

    def __init__(
        self, source: Path, encoding: str, recipe: Recipe, quote: Callable[..., object]
    ) -> None:
        self._faults: list[str] = []
        self._db = sqlite3.connect("")
        self._db.executescript(
            "PRAGMA cache_size = -16000; PRAGMA journal_mode = OFF;"
            "CREATE TABLE calls (custom_id TEXT UNIQUE, method, url, body, line)"
        )
        self.count = 0
        digest = hashlib.sha256()
        lines = _lines(source, encoding)
        table = recipe.table
        rows = self._csv(lines, recipe, table) if table else self._jsonl(lines, recipe)
        for line, custom_id, method, url, body in rows:
            custom_id = f"row-{self.count + 1}" if custom_id is None else custom_id
            try:
                _check_call(custom_id, method, url, body)
                _check_url(url, recipe.base_url)
                if body is not None:
                    _fill(body, method, url, recipe)
                quote(method, url, json=body)  # raises if the call can never fit
                call = str(custom_id), method, url, None if body is None else _encode(body).encode()
                self._db.execute("INSERT INTO calls VALUES (?, ?, ?, ?, ?)", (*call, line))
            except sqlite3.IntegrityError:
                first = self._db.execute("SELECT line FROM calls WHERE custom_id = ?", call[:1])
                self._fault(line, f"the id {custom_id!r} is also on line {first.fetchone()[0]}")
            except ValueError as error:
                self._fault(line, error.args[0] if isinstance(error, NeverFits) else str(error))
            else:
                digest.update(ascii(call).encode())
                self.count += 1
        if self._faults or not self.count:
            raise Refusal(f"{source} has {'bad' if self._faults else 'no'} rows.", *self._faults)
        self.fingerprint = digest.hexdigest()[:16]

    def __iter__(self) -> Iterator[Call]:
        return map(Call._make, self._db.execute(f"{SELECT} ORDER BY rowid"))

    def __getitem__(self, row: int) -> Call:
        return Call._make(self._db.execute(f"{SELECT} WHERE rowid = ?", (row,)).fetchone())

    def close(self) -> None:
        self._db.close()

    def _fault(self, line: int, text: str) -> None:
        self._faults.append(f"line {line}: {text}")
        if len(self._faults) == MOST_FAULTS:
            raise Refusal(f"The input has bad rows. The first {MOST_FAULTS}:", *self._faults)

    def _jsonl(self, lines: Iterator[str], recipe: Recipe) -> Iterator[tuple[Any, ...]]:
        for line, text in enumerate(lines, 1):
            if not text.strip():
                continue
            try:
                row = json.loads(text)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                self._fault(line, f"not one whole JSON object ({reason}); CSV needs --prompt")
                continue
            if not isinstance(row, dict):
                self._fault(line, "not a JSON object")
            elif len(row.keys() & {"custom_id", "method", "url", "body"}) > 1:
                method, url = str(row.get("method", "POST")).upper(), row.get("url", recipe.path)
                custom_id = row.get("custom_id")
                yield line, "" if custom_id is None else custom_id, method, url, row.get("body")
            else:
                yield line, row.pop("custom_id", None), "POST", recipe.path, row

    def _csv(self, lines: Iterator[str], recipe: Recipe, table: Table) -> Iterator[tuple[Any, ...]]:
        csv.field_size_limit(LONGEST_LINE)
        path = recipe.path or chat_path(recipe.preset, recipe.model)
        if not (recipe.model or recipe.rules.endpoint("POST", URL(path).path).model):
            raise Refusal("A CSV file needs --model.")
        body_of = body_maker(path)
        for line, custom_id, text in table.rows(lines, self._fault):
            yield line, custom_id, "POST", path, body_of(text)


def _lines(source: Path, encoding: str) -> Iterator[str]:
    line = 0
    try:
        # Bytes that do not decode come through as lone surrogates, so their line can be named.
        with source.open(encoding=encoding, errors="surrogateescape") as file:
            while text := file.readline(LONGEST_LINE + 1):
                if len(text) > LONGEST_LINE:
                    raise Refusal(f"line {line + 1} is longer than {LONGEST_LINE:,} characters.")
                if not text.isascii() and UNDECODED.search(text):
                    raise UnicodeError
                line += 1
                yield text.removeprefix("\ufeff")
    except UnicodeError as error:
        raise Refusal(
            f"line {line + 1} is not {encoding} text. Save the file as UTF-8, or name its "
            "encoding: --encoding cp1252 for Western European Excel's CSV, "
            "--encoding utf-16 for its Unicode Text."
        ) from error
    except (OSError, LookupError) as error:
        raise Refusal(f"Cannot read the input: {error}") from error


def _fill(body: dict[str, Any], method: str, url: str, recipe: Recipe) -> None:
    """Set what the options give and the row does not."""
    if not (recipe.model or recipe.max_tokens):
        return
    rules = recipe.rules
    endpoint = rules.endpoint(method, url.partition("?")[0])
    if recipe.model and not endpoint.model:
        body.setdefault("model", recipe.model)
    fields = {*CEILINGS, *rules.ceiling_fields}
    if recipe.max_tokens and all(field_at(body, field) is None for field in fields):
        body |= with_field(body, rules.ceiling_field(endpoint), recipe.max_tokens)


def _check_call(custom_id: object, method: object, url: object, body: object) -> None:
    if type(custom_id) not in (str, int) or custom_id == "":
        raise ValueError("the id (custom_id) is missing or is not text")
    if method not in METHODS:
        raise ValueError(f"the method {method!r} is not one of {', '.join(METHODS)}")
    if not isinstance(url, str):
        raise ValueError("no url; bare bodies need --path")
    if not isinstance(body, dict) and (body is not None or method == "POST"):
        raise ValueError("the body is missing or is not a JSON object")
    if isinstance(body, dict) and body.get("stream"):
        raise ValueError('answers are saved whole: remove "stream"')


@lru_cache(maxsize=64)
def _check_url(url: str, base_url: str) -> None:
    is_path = url.startswith("/") and not url.startswith("//")
    if not url.isprintable() or not (is_path or url.startswith(f"{URL(base_url).origin()}/")):
        raise ValueError(f"the url {url!r} is neither a path (/v1/...) nor on --base-url's host")
