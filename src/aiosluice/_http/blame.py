"""Finds a route that the server limits apart from the others, where no header says so.

A route that alone is refused, while calls on other routes wait, is set apart: it is paused and
learned like a server of its own. If a second route is refused at about the same time, the limit is
common to all, and none stays apart.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from math import inf
from zlib import crc32

from yarl import URL

from .._core.limits import APART
from .._core.recent import Recent
from .._core.runtime import clock
from ..providers import Request
from .routes import route_of

REFUSALS = 3  # in a row on one route
RELATED = 60.0  # seconds; two routes that are refused within this time share a limit
KEPT = 900.0  # seconds after its last evidence for which either finding holds

_Route = tuple[str | None, ...]  # the model, the method and the path's segments


@dataclass
class _Suspect:
    """The route of the latest refusals."""

    route: _Route
    rank: int  # of the first call that was refused
    refusals: int = 0
    refused_at: float = -inf


class Blame:
    """For one origin."""

    def __init__(self) -> None:
        # The latest calls to begin: the rank, model, method and URL of each.
        self.calls: deque[tuple[int, str | None, str, URL]] = deque(maxlen=64)
        self._suspect = _Suspect((), 0)
        self._apart_until: Recent[_Route, float] = Recent()
        self._common_until = -inf

    def bucket_of(self, request: Request, model: str | None) -> str | None:
        """None unless the route is apart. The name goes to the store, so it hides the path."""
        if not self._apart_until:
            return None
        route = _route(model, request.method, request.url)
        if clock() < self._apart_until.get(route, -inf):
            return f"{APART}{crc32(repr(route).encode()):08x}"
        self._apart_until.pop(route, None)
        return None

    def note_refusal(self, request: Request, model: str | None, rank: int) -> bool:
        """True if this refusal sets its route apart."""
        route, suspect, now = _route(model, request.method, request.url), self._suspect, clock()
        if route != suspect.route and now - suspect.refused_at < RELATED:
            self._common_until = now + KEPT
            self._apart_until.clear()
        if route != suspect.route or now - suspect.refused_at > KEPT:
            suspect = self._suspect = _Suspect(route, rank)
        suspect.refusals, suspect.refused_at = suspect.refusals + 1, now
        if route in self._apart_until:
            self._apart_until[route] = now + KEPT
        elif suspect.refusals >= REFUSALS and now > self._common_until and self._holds_up_others():
            self._apart_until.add(route, now + KEPT)
            return True
        return False

    def _holds_up_others(self) -> bool:
        later = (_route(*call[1:]) for call in self.calls.copy() if call[0] > self._suspect.rank)
        return any(each != self._suspect.route and each not in self._apart_until for each in later)


def _route(model: str | None, method: str, url: URL) -> _Route:
    return model, *route_of(method, url)
