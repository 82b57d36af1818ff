"""Which of a server's named buckets each route spends, as its replies have told."""

from __future__ import annotations

from .._core.recent import Recent
from ..providers import Request

DEEPEST = 6  # path segments that tell routes apart

_Route = tuple[str, ...]


class Routes(Recent[_Route, str]):
    """A route that has not been called is taken to be like the last one with the same beginning."""

    def note(self, request: Request, bucket: str) -> None:
        for route in _beginnings(request):
            self.pop(route, None)
            self.add(route, bucket)

    def bucket_of(self, request: Request) -> str | None:
        bucket = next((self[route] for route in _beginnings(request) if route in self), None)
        # A bucket such as a channel's is counted apart for the id that follows the path's first word.
        major = request.url.raw_parts[1:5]
        ids = [part for part in major if part.isdigit() and len(part) > 12]
        return f"{bucket} {ids[0]}" if bucket and ids else bucket


def _beginnings(request: Request) -> list[_Route]:
    """The method and the path, longest first. Numbers are ids, and all alike."""
    parts = ["#" if part.isdigit() else part for part in request.url.raw_parts[1 : DEEPEST + 1]]
    return [(request.method, *parts[:size]) for size in range(len(parts), 0, -1)] or [
        (request.method,)
    ]
