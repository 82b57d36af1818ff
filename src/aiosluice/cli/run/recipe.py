"""How one row of the input becomes a call."""

import hashlib
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from yarl import URL

from ...providers import Tokens
from ...providers._endpoints import CEILINGS, ceiling_of, field_at, with_field
from .bodies import Body, chat_path, shape_of
from .messages import CannotStart
from .table import Table

METHODS = ("POST", "GET", "PUT", "PATCH", "DELETE")
# Left out of a call's digest. They are part of the stored format, so no preset may change them.
CEILING_FIELDS = (
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("generationConfig.maxOutputTokens", "generation_config.max_output_tokens"),
)

compact = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_sorted = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


class RowCall(NamedTuple):
    row: int  # its place among the calls, from 1
    custom_id: str
    method: str
    url: str
    body: bytes | None
    digest: str  # of what is asked, apart from the ceiling and the user's tag
    max_tokens: int  # 0 if it sets none
    metadata: str | None  # the user's tag, as JSON


class Draft(NamedTuple):
    """A row as the input gives it: unchecked, and with nothing from the options but its path."""

    custom_id: Any
    method: str
    url: Any
    body: Any
    metadata: Any = None  # the user's tag: beside the body, or among a bare one's fields
    is_bare: bool = False


@dataclass(frozen=True)
class Recipe:
    base_url: str
    path: str | None
    model: str | None
    max_tokens: int | None
    rules: Tokens  # where the provider keeps the model and the ceiling
    table: Table | None  # None for JSON
    preset: str | None = None
    system: str | None = None
    settings: Sequence[tuple[str, Any]] = ()
    is_job: bool = False

    def draft(self, row: dict[str, Any]) -> Draft:
        """Tell which form a JSON row is in."""
        custom_id, tag = row.get("custom_id"), row.get("metadata")
        if is_openai_row(row):
            method, url = str(row.get("method", "POST")).upper(), row.get("url", self.path)
            return Draft("" if custom_id is None else custom_id, method, url, row.get("body"), tag)
        body = {name: value for name, value in row.items() if name not in ("custom_id", "metadata")}
        if "custom_id" in row and body.keys() == {"params"} and field_at(body, "params.messages"):
            return Draft(custom_id, "POST", self.path or "/v1/messages", body["params"], tag)
        return Draft(custom_id, "POST", self.path, body, tag, is_bare=True)

    def sends_metadata(self, draft: Draft) -> bool:
        return draft.is_bare and shape_of(draft.url).takes_metadata(draft.metadata, self.preset)

    def call(self, row: int, draft: Draft) -> RowCall:
        """Give the call, or raise `ValueError` with what is wrong."""
        custom_id, method, url, body, tag, _ = draft
        custom_id = f"row-{row}" if custom_id is None else custom_id
        self._check(custom_id, method, url, body)
        metadata = None if tag is None else compact(tag)
        if body is None:
            digest = _digest(method, url, "")
            return RowCall(row, str(custom_id), method, url, None, digest, 0, metadata)
        body = self._shaped(body, method, url)
        if body.get("stream"):
            raise ValueError('answers are saved whole: remove "stream"')
        digest = _digest(method, url, _question(body))
        if self.sends_metadata(draft):
            body = {"metadata": tag} | body
        ceiling = ceiling_of(body, CEILING_FIELDS) or 0
        data = compact(body).encode()
        return RowCall(row, str(custom_id), method, url, data, digest, ceiling, metadata)

    def _shaped(self, body: Body, method: str, url: str) -> Body:
        """Add what the options give. The model and the ceiling are for rows that set none."""
        rules, shape = self.rules, shape_of(url)
        endpoint = rules.endpoint(method, url.partition("?")[0])
        if self.system is not None:
            body = shape.instructed(body, self.system)
        for name, value in self.settings:
            if name == "max_tokens":
                body = with_field(_without_ceiling(body), rules.ceiling_field(endpoint), value)
            else:
                body = shape.with_setting(body, name, value)
        for name in CEILINGS:
            if isinstance(text := body.get(name), str) and text.isdecimal():
                body = body | {name: int(text)}
        if self.model and not endpoint.model and "model" not in body:
            body = body | {"model": self.model}
        if self.max_tokens and all(
            field_at(body, field) is None for field in {*CEILINGS, *rules.ceiling_fields}
        ):
            body = with_field(body, rules.ceiling_field(endpoint), self.max_tokens)
        return body

    def _check(self, custom_id: object, method: str, url: object, body: object) -> None:
        if type(custom_id) not in (str, int) or custom_id == "":
            raise ValueError("the id (custom_id) is missing or is not text")
        if method not in METHODS:
            raise ValueError(f"the method {method!r} is not one of {', '.join(METHODS)}")
        if self.is_job and method != "POST":
            raise ValueError(f"with --poll each row starts a job, which takes a POST, not {method}")
        if not isinstance(url, str):
            raise ValueError("no url; bare bodies need --path")
        if not isinstance(body, dict) and (body is not None or method == "POST"):
            raise ValueError("the body is missing or is not a JSON object")
        check_url(url, self.base_url)


class Template:
    """A table's calls differ only in their prompt, so the rest is built and checked once."""

    def __init__(self, recipe: Recipe) -> None:
        self._path = path = recipe.path or chat_path(recipe.preset, recipe.model)
        has_model = recipe.model or "model" in dict(recipe.settings)
        if not (has_model or recipe.rules.endpoint("POST", URL(path).path).model):
            raise CannotStart("A table needs --model.")
        mark = secrets.token_hex(16)  # stands for the prompt
        try:
            model = recipe.call(1, self.draft(None, mark))
        except ValueError as error:
            raise CannotStart(str(error)) from error
        body = (model.body or b"").decode()
        if mark not in body:
            raise CannotStart("--set replaces the field that holds the prompt.")
        self._body = body.split(compact(mark))
        self._question = _question(json.loads(body)).split(compact(mark))
        self._max_tokens = model.max_tokens

    def draft(self, custom_id: str | None, prompt: str) -> Draft:
        return Draft(custom_id, "POST", self._path, shape_of(self._path).asking(prompt))

    def call(self, row: int, custom_id: str | None, prompt: str) -> RowCall:
        if custom_id == "":
            raise ValueError("the id is missing")
        text = compact(prompt)
        body = text.join(self._body).encode()
        digest = _digest("POST", self._path, text.join(self._question))
        name = custom_id or f"row-{row}"
        return RowCall(row, name, "POST", self._path, body, digest, self._max_tokens, None)


def is_openai_row(row: dict[str, Any]) -> bool:
    return len(row.keys() & {"custom_id", "method", "url", "body"}) > 1


@lru_cache(maxsize=64)
def check_url(url: str, base_url: str) -> None:
    is_path = url.startswith("/") and not url.startswith("//")
    if not url.isprintable() or not (is_path or url.startswith(f"{URL(base_url).origin()}/")):
        raise ValueError(f"the url {url!r} is neither a path (/v1/...) nor on --base-url's host")


def _without_ceiling(body: Body) -> Body:
    body = body.copy()
    for field in CEILING_FIELDS:
        name, _, inner = field.partition(".")
        if not inner:
            body.pop(name, None)
        elif isinstance(body.get(name), dict):
            body[name] = {key: value for key, value in body[name].items() if key != inner}
            if not body[name]:
                del body[name]
    return body


def _question(body: Body) -> str:
    """The order of fields means nothing, except in a schema: a model writes in that order."""
    body = _without_ceiling(body)
    text = _sorted(body)
    return compact(dict(sorted(body.items()))) if '"properties":' in text else text


def _digest(method: str, url: str, question: str) -> str:
    return hashlib.sha256(f"{method} {url}\n{question}".encode()).hexdigest()[:32]
