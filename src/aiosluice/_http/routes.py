"""Which of a server's named buckets each route spends, as its replies have told."""

from __future__ import annotations

import re
from itertools import dropwhile
from typing import NamedTuple
from zlib import crc32

from yarl import URL

from .._core.recent import Recent
from ..providers import Request

DEEPEST = 6  # path segments that tell routes apart
_MOUNT = re.compile(r"api|v[0-9.]+")  # a leading segment that all of a server's routes may share
_OWNERS = ("channels", "guilds", "webhooks")  # Discord counts a bucket apart for each of these

_Route = tuple[str, ...]  # the method, then the path's segments


class _Branch(NamedTuple):
    """What the latest replies from under one path have named."""

    bucket: str
    only_under: str | None  # the next segment, until a second one has named the same bucket


class Routes:
    def __init__(self) -> None:
        self._buckets: Recent[_Route, str] = Recent()
        self._branches: Recent[_Route, _Branch] = Recent()

    def note(self, request: Request, bucket: str) -> None:
        route = route_of(request.method, request.url)
        self._buckets.pop(route, None)  # so that a route in use is the last to be dropped
        self._buckets.add(route, bucket)
        for size in range(2, len(route)):
            first = _Branch(bucket, route[size])
            before = self._branches.pop(route[:size], first)
            agrees = before.bucket == bucket and before != first
            self._branches.add(route[:size], _Branch(bucket, None) if agrees else first)

    def bucket_of(self, request: Request) -> str | None:
        """None if the server names no buckets.

        A new route is taken to be like its siblings, if two of them agree. Otherwise it gets a
        stand-in, so that it is approached by doubling and no spent bucket holds it back.
        """
        if not self._buckets:
            return None
        route = route_of(request.method, request.url)
        bucket = self._buckets.get(route) or self._of_siblings(route) or _stand_in(route)
        match _segments(request.url):
            case [kind, owner, *_] if kind in _OWNERS and owner.isdigit():
                return f"{bucket} {owner}"
        return bucket

    def _of_siblings(self, route: _Route) -> str | None:
        for size in range(len(route) - 1, 1, -1):
            if (branch := self._branches.get(route[:size])) and branch.only_under is None:
                return branch.bucket
        return None


def _segments(url: URL) -> list[str]:
    return list(dropwhile(_MOUNT.fullmatch, url.raw_parts[1:]))[:DEEPEST]


def route_of(method: str, url: URL) -> _Route:
    """Numbers are ids, and all alike."""
    return method, *("#" if part.isdigit() else part for part in _segments(url))


def _stand_in(route: _Route) -> str:
    """The name goes to the store, and a path may hold a secret."""
    return f"unknown-{crc32(repr(route[:2]).encode()):08x}"
