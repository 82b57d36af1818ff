"""Rows that each ask for one vector, sent as lists by the code behind `Session.embed`."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from yarl import URL

from ..._http.room import USUAL_TEXTS
from ..._reuse import Whole
from ..._reuse.faults import fault_of
from ..._reuse.vectors import read_vectors
from ...errors import RequestFailed
from ...providers import Provider
from .bodies import Body
from .recipe import compact
from .replies import RawReply


def is_for_embeddings(url: str) -> bool:
    return "embeddings" in url and URL(url).name == "embeddings"


class Embedding:
    def __init__(self, provider: Provider) -> None:
        self.size, self._name = int(min(USUAL_TEXTS, provider.max_inputs)), provider.name

    def kind(self, url: str, body: Body) -> str | None:
        is_one_text = isinstance(body.get("input"), str) and is_for_embeddings(url)
        return compact(body | {"input": ""}) if is_one_text else None

    def join(self, url: str, bodies: Sequence[Body]) -> Body:
        return bodies[0] | {"input": [body["input"] for body in bodies]}

    def split(self, reply: RawReply, rows: int) -> list[Any]:
        try:
            read_vectors(_whole(reply), rows, self._name)
        except RequestFailed:
            self.size = 1  # This server does not answer lists, and each try is billed.
            return [None] * rows
        items = sorted(reply.document["data"], key=lambda item: item.get("index", 0))
        return [reply.document | {"data": [item | {"index": 0}]} for item in items]

    def dump(self, part: Any) -> str:
        return msgspec.json.encode(part).decode()  # many times faster than json on floats

    def may_pass_if_smaller(self, refusal: RawReply) -> bool:
        return fault_of(_whole(refusal).failure(self._name)) == "texts"


def _whole(reply: RawReply) -> Whole:
    return Whole(reply.status, {}, reply.text.encode(errors="replace"))


class Texts:
    """A list's texts. As many leave as there is room for at admission, and `on_seal` is told."""

    def __init__(self, body: Body, on_seal: Callable[[int], None]) -> None:
        self._body, self._on_seal = body, on_seal
        self._texts: Sequence[str] = body["input"]
        self.is_sealed = False

    def candidates(self) -> Sequence[str]:
        return self._texts

    def document(self, texts: Sequence[str]) -> Body:
        return self._body | {"input": list(texts)}

    def tokens(self, texts: Sequence[str]) -> None:
        return None

    def seal(self, texts: Sequence[str]) -> Sequence[str]:
        if not self.is_sealed:
            self._texts, self.is_sealed = texts, True
            self._on_seal(len(texts))
        return self._texts
