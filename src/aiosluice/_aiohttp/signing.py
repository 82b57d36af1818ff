"""Putting the API key on a request."""

from __future__ import annotations

from ..providers import Auth
from ..providers._headers import Headers
from .sender import AiohttpSender


class _Secret(str):
    """A header value that stays out of the reprs of aiohttp's errors."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "'<key>'"


class Signer:
    """Holds a session's own key, which goes only to the origin of its base URL."""

    def __init__(self, auth: Auth, key: str | None, origin: str) -> None:
        self._auth, self._key, self._origin = auth, key, origin
        self._signature = _Secret(auth.prefix + (key or ""))

    def key_in(self, headers: Headers) -> str:
        """The key that a request with these headers carries, if any."""
        return headers.get(self._auth.header, "").removeprefix(self._auth.prefix)

    def sign(self, sender: AiohttpSender, origin: str, key: str | None) -> str | None:
        """Add the key, unless the caller's headers hold one. Gives the key that is sent."""
        auth, headers = self._auth, sender.headers
        if key is None and auth.header in headers:
            signature = headers[auth.header]
        elif origin != self._origin:
            sender.withhold_defaults(auth.header)
            return None
        elif key:
            headers[auth.header] = _Secret(auth.prefix + key)
            return key
        elif self._key:
            headers[auth.header] = self._signature
            return self._key
        elif not (signature := sender.http.headers.get(auth.header, "")):
            return None
        headers[auth.header] = _Secret(signature)
        return signature.removeprefix(auth.prefix)
