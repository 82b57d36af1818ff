"""The gate as an httpx transport, which is how the SDKs of Groq and Cohere take it."""

try:
    import httpx
except ImportError as error:
    raise ImportError("aiosluice.httpx needs the `httpx` extra of aiosluice") from error

from ._httpx import BaseTransport, Library

__all__ = ["Transport"]


class Transport(
    BaseTransport[httpx.Request, httpx.Response, httpx.BaseTransport, httpx.AsyncBaseTransport],
    httpx.BaseTransport,
    httpx.AsyncBaseTransport,
):
    """Gates, settles and retries the requests of `httpx.Client` and `httpx.AsyncClient`."""

    _library = Library(httpx)
