"""A request's body, which may be sent many times."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aiohttp import ClientSession, FormData, hdrs, payload
from aiohttp.abc import AbstractStreamWriter
from multidict import CIMultiDict

from ..providers._usage import parse_json
from .internals import serialize_json

_JSON = CIMultiDict({hdrs.CONTENT_TYPE: "application/json"})


class Body(payload.Payload):
    """Wraps JSON as bytes, or any payload of aiohttp's, which it keeps aiohttp from closing."""

    def __init__(self, content: bytes | payload.Payload) -> None:
        # The base class's constructor is slow, and every property that it serves is replaced here.
        self._content = content
        if isinstance(content, bytes):
            self._length: int | None = len(content)
            self._fields = _JSON
        else:
            self._length, self._fields = content.size, content.headers
        self.on_writing: Callable[[Any], None] | None = None  # is given the connection's protocol
        self.on_written: Callable[[], None] | None = None

    @classmethod
    def of(cls, http: ClientSession, json: Any, data: Any) -> Body | None:
        if json is not None and data is None:
            return cls(serialize_json(http, json))
        return cls.of_data(json, data)

    @classmethod
    def of_data(cls, json: Any, data: Any) -> Body | None:
        if data is None:
            return None
        if json is not None:
            raise ValueError("data and json parameters can not be used at the same time")
        if isinstance(data, Body):
            return data
        data = data() if isinstance(data, FormData) else data
        try:
            return cls(payload.get_payload(data, disposition=None))
        except payload.LookupError:
            return cls(FormData(data)())

    @property
    def size(self) -> int | None:
        return self._length

    @property
    def headers(self) -> CIMultiDict[str]:
        return self._fields

    @property
    def content_type(self) -> str:
        return self.headers[hdrs.CONTENT_TYPE]

    @property
    def encoding(self) -> str | None:
        return "utf-8" if isinstance(self._content, bytes) else self._content.encoding

    @property
    def filename(self) -> str | None:
        return None if isinstance(self._content, bytes) else self._content.filename

    @property
    def autoclose(self) -> bool:
        return True

    @property
    def consumed(self) -> bool:
        return not isinstance(self._content, bytes) and self._content.consumed

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return self._content.decode(encoding, errors)

    async def as_bytes(self, encoding: str = "utf-8", errors: str = "strict") -> bytes:
        content = self._content
        return content if isinstance(content, bytes) else await content.as_bytes(encoding, errors)

    async def document(self, most: float) -> Any:
        """The body parsed, if it is JSON of at most this many bytes, held in memory."""
        in_memory = isinstance(self._content, payload.BytesPayload | payload.BytesIOPayload)
        if isinstance(self._content, bytes) or (in_memory and (self.size or 0) <= most):
            return parse_json(bytes(await self.as_bytes()))
        return None

    async def write(self, writer: AbstractStreamWriter) -> None:
        await self.write_with_length(writer, None)

    async def write_with_length(
        self, writer: AbstractStreamWriter, content_length: int | None
    ) -> None:
        if self.on_writing:
            self.on_writing(writer.protocol)  # type: ignore[attr-defined]
        if isinstance(self._content, bytes):
            await writer.write(self._content[:content_length])
        else:
            await self._content.write_with_length(writer, content_length)
        if self.on_written:
            self.on_written()

    async def close(self) -> None:
        """aiohttp calls this after each send."""

    async def release(self) -> None:
        """The call is over."""
        if not isinstance(self._content, bytes):
            await self._content.close()

    def __deepcopy__(self, memo: object) -> Body:  # mocking libraries record the arguments
        return self
