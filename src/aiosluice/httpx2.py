"""The gate as an httpx2 transport, which is how the OpenAI and Anthropic SDKs take it."""

try:
    import httpx2
except ImportError as error:
    raise ImportError("aiosluice.httpx2 needs the `httpx2` extra of aiosluice") from error

from ._httpx import BaseTransport, Library

__all__ = ["Transport"]


class Transport(
    BaseTransport[httpx2.Request, httpx2.Response, httpx2.BaseTransport, httpx2.AsyncBaseTransport],
    httpx2.BaseTransport,
    httpx2.AsyncBaseTransport,
):
    """Gates, settles and retries the requests of `httpx2.Client` and `httpx2.AsyncClient`."""

    _library = Library(httpx2)
