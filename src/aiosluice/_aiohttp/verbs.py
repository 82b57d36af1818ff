"""The request methods that sessions and pools have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Unpack

from yarl import URL

from .options import RequestOptions
from .pending import PendingResponse


class Verbs(ABC):
    @abstractmethod
    def _request(self, method: str, url: str | URL, keywords: Any) -> PendingResponse: ...

    def request(
        self, method: str, url: str | URL, **options: Unpack[RequestOptions]
    ) -> PendingResponse:
        """Send a request when the limits allow. Await it, or enter it with `async with`.

        It takes aiohttp's keywords, gives an `aiohttp.ClientResponse`, and also takes:

        Args:
            max_wait: Raise `WaitTooLong` rather than wait more than this many seconds in all.
            background: Yield to other calls, and leave them the session's headroom.
            api_key, account, model: In place of the session's, or of the body's model.
            tenant: Whom the call is for. Waiting tenants take fair turns. It is never sent.
            tokens, cost: What to reserve, in place of the estimate.
            in_flight: Called with True just before an attempt leaves, and with False when the call
                goes back to waiting. If it raises, nothing is sent.
        """
        return self._request(method.upper(), url, options)

    def get(self, url: str | URL, **options: Unpack[RequestOptions]) -> PendingResponse:
        """Send a GET. See `request`."""
        return self._request("GET", url, options)

    def post(self, url: str | URL, **options: Unpack[RequestOptions]) -> PendingResponse:
        """Send a POST. See `request`."""
        return self._request("POST", url, options)

    def put(self, url: str | URL, **options: Unpack[RequestOptions]) -> PendingResponse:
        """Send a PUT. See `request`."""
        return self._request("PUT", url, options)

    def patch(self, url: str | URL, **options: Unpack[RequestOptions]) -> PendingResponse:
        """Send a PATCH. See `request`."""
        return self._request("PATCH", url, options)

    def delete(self, url: str | URL, **options: Unpack[RequestOptions]) -> PendingResponse:
        """Send a DELETE. See `request`."""
        return self._request("DELETE", url, options)

    def options(self, url: str | URL, **options: Unpack[RequestOptions]) -> PendingResponse:
        """Send an OPTIONS. See `request`."""
        return self._request("OPTIONS", url, options)

    def head(self, url: str | URL, **options: Unpack[RequestOptions]) -> PendingResponse:
        """Send a HEAD, which by default follows no redirect. See `request`."""
        options.setdefault("allow_redirects", False)
        return self._request("HEAD", url, options)
