"""BackResto's partner API: pages of records, where a refused request spends budget too."""

from typing import Any, Unpack

from aiohttp import web

from .server import Call, Options, Simulator, reply, retry_after

MAX_PAGE = 100


class BackResto(Simulator):
    """A sliding window of `requests` for each key. A GET of any path pages through `records`.

    BackResto does not publish these, so they are assumed: the `cursor` parameter; the page
    `{"data": [...], "next": cursor or null}` and its default size of 25; the problem `type` URIs.
    """

    def __init__(
        self,
        requests: int = 300,
        per: float = 60,
        *,
        records: int = 1000,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(requests, per, **options)
        self.records = records

    async def _respond(self, request: web.Request, call: Call, body: Any) -> web.StreamResponse:
        ledger = self._ledger(call.key)
        ledger.book(call.at)
        if ledger.requests > self.requests:
            response = problem(429, "rate-limit-exceeded", "Rate limit exceeded")
            response.headers.update(retry_after(ledger.frees_at(self.requests) - call.at))
            return response
        if call.method != "GET":
            return problem(405, "method-not-allowed", "Only GET is served")
        try:
            size, start = int(request.query.get("limit", 25)), int(request.query.get("cursor", 0))
        except ValueError:
            return problem(400, "invalid-request", "Malformed limit or cursor")
        if not 1 <= size <= MAX_PAGE or start < 0:
            return problem(400, "invalid-request", f"Bad cursor, or limit not in 1 to {MAX_PAGE}")
        end = min(start + size, self.records)
        data = [{"id": number} for number in range(start, end)]
        return reply(200, {"data": data, "next": str(end) if end < self.records else None})


def problem(status: int, kind: str, title: str) -> web.Response:
    document = {"type": f"/problems/{kind}", "title": title, "status": status}
    return reply(status, document, {"Content-Type": "application/problem+json"})
