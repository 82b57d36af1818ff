"""httpx or httpx2. They have the same names, but neither accepts the other's objects.

This package is type-checked against httpx2, and imports neither library.
"""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

from multidict import CIMultiDict

from . import streams

if TYPE_CHECKING:
    import httpx2

S = TypeVar("S")

FRAMING_HEADERS = ("content-encoding", "content-length", "transfer-encoding")


def headers_of(message: httpx2.Request | httpx2.Response) -> CIMultiDict[str]:
    return CIMultiDict(
        [(name.decode("latin-1"), value.decode("latin-1")) for name, value in message.headers.raw]
    )


class Library:
    def __init__(self, module: ModuleType) -> None:
        self.name = module.__name__
        self.module: Any = module
        self.Request: type[httpx2.Request] = module.Request
        self.Response: type[httpx2.Response] = module.Response
        self.ByteStream: type[httpx2.ByteStream] = module.ByteStream
        self.RequestError: type[httpx2.RequestError] = module.RequestError
        self.Upload = _joined(streams.Upload, module.AsyncByteStream)
        self.SyncUpload = _joined(streams.SyncUpload, module.SyncByteStream)
        self.Pooled = _joined(streams.Pooled, module.AsyncByteStream)
        self.Awaited = _joined(streams.Awaited, module.AsyncByteStream)
        self.Download = _joined(streams.Download, module.AsyncByteStream)
        self.Blocking = _joined(streams.Blocking, module.SyncByteStream)


def _joined(ours: type[S], base: type) -> type[S]:
    """One of our stream classes, as a subclass of the one that the library insists on."""
    return type(ours.__name__, (ours, base), {"__module__": ours.__module__})
