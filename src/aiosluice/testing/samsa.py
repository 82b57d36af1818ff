"""Samsa: jobs that hold a slot long after their request, and polls that count as requests."""

import asyncio
import heapq
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Unpack

from aiohttp import ClientError, ClientSession, web
from yarl import URL

from .server import Call, Options, Simulator, reply, require_positive, retry_after

JOBS = "/v1/jobs"


class Samsa(Simulator):
    """A sliding window of `requests` for each key, and `jobs` active jobs over all keys.

    `duration` maps a job's spec to its length in seconds: by default 15 to 25, scaled by
    `per / 60`. The spec `{"fail": true}` ends as `failed`. A loopback `webhook_url` in the spec
    gets one POST of the final document. `peak_jobs` is the most jobs that were active at once.

    Samsa does not publish these, so they are assumed: `POST /v1/jobs` and `GET /v1/jobs/{id}`; the
    job document, `completed` and `failed`; webhooks; that `X-RateLimit-Reset` is when one place
    comes free; that `too_many_active_jobs` spends a request and `rate_limited` does not.
    """

    def __init__(
        self,
        requests: int = 60,
        jobs: int = 5,
        per: float = 60,
        *,
        duration: Callable[[dict[str, Any]], float] | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(requests, per, **options)
        require_positive(jobs=jobs)
        self.jobs = jobs
        self.peak_jobs = 0
        self._duration = duration or (lambda spec: self._random.uniform(15, 25) * per / 60)
        self._submitted: dict[str, tuple[float, float, dict[str, Any]]] = {}
        self._active: list[float] = []  # A heap of the times at which jobs end.

    async def _respond(self, request: web.Request, call: Call, body: Any) -> web.StreamResponse:
        admitted, headers = self._count(call)
        if not admitted:
            message = (
                "API rate limit exceeded. Slow down and retry after the rate-limit window resets."
            )
            return self._error(429, "rate_limited", message, headers)
        if (call.method, call.path) == ("POST", JOBS):
            return self._submit(call, {} if body is None else body, headers)
        if call.method == "GET" and not call.path.startswith(f"{JOBS}/"):
            return reply(200, {"path": call.path}, headers)
        job = call.path.removeprefix(f"{JOBS}/")
        if call.method != "GET" or job not in self._submitted:
            return self._error(404, "not_found", "No such job or route.", headers)
        return reply(200, self._document(job, call.at), headers)

    def _submit(self, call: Call, spec: Any, headers: dict[str, str]) -> web.Response:
        if not isinstance(spec, dict):
            return self._error(400, "invalid_request", "The spec must be a JSON object.", headers)
        webhook = spec.get("webhook_url")
        if webhook is not None and not is_loopback(webhook):
            return self._error(400, "invalid_request", "webhook_url must be on loopback.", headers)
        while self._active and self._active[0] <= call.at:
            heapq.heappop(self._active)
        if len(self._active) >= self.jobs:
            message = (
                f"Too many active jobs for this organization ({len(self._active)}/{self.jobs}). "
                "Wait for in-flight jobs to finish before submitting more."
            )
            return self._error(429, "too_many_active_jobs", message, retry_after(self.per / 12))
        job, ends = f"job_{len(self._submitted) + 1}", call.at + self._duration(spec)
        self._submitted[job] = call.at, ends, spec
        heapq.heappush(self._active, ends)
        self.peak_jobs = max(self.peak_jobs, len(self._active))
        if webhook is not None:
            self._track(asyncio.create_task(self._notify(webhook, job, ends)))
        return reply(202, {"id": job, "status": "pending"}, headers)

    def _document(self, job: str, now: float) -> dict[str, Any]:
        began, ends, spec = self._submitted[job]
        if now < ends:
            queued = now - began < (ends - began) / 10
            return {"id": job, "status": "pending" if queued else "processing"}
        if spec.get("fail"):
            return {"id": job, "status": "failed", "error": "The spec asked for a failure."}
        return {"id": job, "status": "completed", "result": spec}

    async def _notify(self, url: str, job: str, ends: float) -> None:
        while (left := ends - self._now()) > 0:  # Timers may fire early; the slot must be free.
            await asyncio.sleep(max(left, 0.001))
        await self._travel()
        with suppress(ClientError, TimeoutError):
            async with ClientSession() as http:
                # A redirect could lead off this machine.
                await http.post(url, json=self._document(job, ends), allow_redirects=False)

    def _error(self, status: int, code: str, message: str, headers: dict[str, str]) -> web.Response:
        kind = "rate_limit_error" if status == 429 else "invalid_request_error"
        request_id = f"req_{len(self.log):016x}"
        error = {"type": kind, "code": code, "message": message, "request_id": request_id}
        return reply(status, {"error": error}, headers)


def is_loopback(url: Any) -> bool:
    try:
        return URL(url).host in ("127.0.0.1", "::1", "localhost")
    except (TypeError, ValueError):
        return False
