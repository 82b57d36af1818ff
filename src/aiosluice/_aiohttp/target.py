"""One place where a pool may send a call, and a request as it is sent there."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any
from urllib.parse import quote

from yarl import URL

from .._core.limits import check_number
from .._core.text import escape
from .._http.options import check_api_key
from .session import Session
from .urls import join

_PLACEHOLDER = re.compile(r"\{model\}|%7Bmodel%7D")


@dataclass(frozen=True, eq=False)
class Target:
    """A session, as one of a `Pool`'s choices.

    Args:
        model: Written into each request: in its JSON body, or in its path if that names a model
            or has `{model}`. By default the request's own is kept.
        api_key, account: In place of the session's.
        after: Keep it in reserve until a call has waited this many seconds, or is sure to.
    """

    session: Session
    _: KW_ONLY
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    account: str | None = None
    after: float = 0

    def __post_init__(self) -> None:
        if not isinstance(self.session, Session):
            raise TypeError(f"a target needs a Session, not {type(self.session).__name__}")
        if self.model is not None and not (isinstance(self.model, str) and self.model):
            raise ValueError(f"model must be the model's name: {self.model!r}")
        check_api_key(self.api_key)
        check_number("after", self.after)

    def __str__(self) -> str:
        given = {"model": self.model, "account": self.account}
        details = "".join(f" {name}={value}" for name, value in given.items() if value is not None)
        return escape(self.session._dispatcher.origin.limiter.name + details)


def with_model(
    target: Target, method: str, url: str | URL, json: Any, *, has_body: bool
) -> tuple[str | URL, Any]:
    """A request's URL and JSON for this target. The JSON is the same object if nothing changes."""
    model, text = target.model, str(url)
    if model is None:
        if _PLACEHOLDER.search(text):
            raise ValueError(f"the URL has {{model}}, but the target {target} has no model")
        return url, json
    named = None if _PLACEHOLDER.search(text) else model_in_path(target, method, url)
    place = re.compile(rf"(?<=/){re.escape(named)}(?=[/:?]|$)") if named else _PLACEHOLDER
    written, in_path = place.subn(quote(model, safe=""), text, count=1)
    if in_path:
        url = URL(written, encoded=True) if isinstance(url, URL) else written
    elif named not in (None, model):
        raise ValueError(f"the base URL of the target {target} names another model")
    if isinstance(json, Mapping):
        if "model" in json or not (in_path or named):
            json = {**json, "model": model}
    elif has_body and not (in_path or named):
        raise ValueError(f"the model of the target {target} can be written only into a JSON object")
    return url, json


def model_in_path(target: Target, method: str, url: str | URL) -> str | None:
    dispatcher = target.session._dispatcher
    return dispatcher.origin.endpoint(method, join(dispatcher.base, url)[0].path).model
