"""Userbot's platform API: a limit that only the headers tell."""

from typing import Any, Unpack

from aiohttp import web

from .server import Call, Options, Simulator, reply


class UserbotPlatform(Simulator):
    """`requests` for each key in a fixed period, announced in `x-ratelimit-*`. Any path answers.

    Userbot does not publish these, so they are assumed: the figure of 120; that a period opens
    with a key's first request; that refused requests are free; both bodies.
    """

    _fixed_period = True

    def __init__(self, requests: int = 120, per: float = 60, **options: Unpack[Options]) -> None:
        super().__init__(requests, per, **options)

    async def _respond(self, request: web.Request, call: Call, body: Any) -> web.StreamResponse:
        admitted, headers = self._count(call)
        headers = {name.lower(): value for name, value in headers.items()}
        if not admitted:
            return reply(429, {"message": "Too Many Requests"}, headers)
        return reply(200, {"path": call.path}, headers)
