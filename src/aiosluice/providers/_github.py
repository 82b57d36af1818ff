"""GitHub's REST and GraphQL APIs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .._core.limits import Limit, Rate, Slots
from ._base import Auth, Provider, Request
from ._hidden import ErrorsIn200
from ._replies import Reply, Ruling, Verdict, judge, objects_in

_REFUSAL = re.compile(r"^RATE_LIMIT|API rate limit|secondary rate limit|abuse detection")


def _judge(reply: Reply) -> Verdict | Ruling:
    headers = reply.headers
    is_spent = headers.get("x-ratelimit-remaining") == "0" and "x-ratelimit-reset" in headers
    refused = reply.status == 429 or (reply.status == 403 and _REFUSAL.search(reply.message))
    if refused and not is_spent and "retry-after" not in headers:  # a secondary limit
        return Ruling("throttled", 60, doubles=True)
    return judge(reply)


def _graphql_status(document: Mapping[str, Any]) -> int | None:
    if document.get("data"):  # a part of the query or mutation has run
        return None
    texts = (f"{e.get('type')} {e.get('message')}" for e in objects_in(document.get("errors")))
    return 429 if any(map(_REFUSAL.search, texts)) else None


def _points(request: Request) -> Mapping[str, float]:
    return {"points": 1 if request.method in ("GET", "HEAD", "OPTIONS") else 5}


def github(
    requests: float | None = None,
    per: float = 3600,
    *,
    concurrent: int = 100,
    points: float | None = None,
    auth: Auth = Auth(),
) -> Provider:
    """The limit of each resource, such as `core` or `search`, is learned from the headers.

    Args:
        requests, per: A limit of your own for each key, over all resources.
        concurrent: Requests at once, for the account.
        points: Points a minute for the account, over all endpoints. A read is 1 and a write is 5.
            GitHub allows 900 for each endpoint.
        auth: Where the key goes.
    """
    limits: list[Limit] = [Slots(concurrent)]
    if requests is not None:
        limits.append(Rate(requests, per, scope=("key",)))
    if points is not None:
        limits.append(Rate(points, 60, "points", ("account",)))
    return Provider(
        "github",
        *limits,
        base_url="https://api.github.com",
        scope=("key",),
        auth=auth,
        cost=None if points is None else _points,
        judge=_judge,
        errors_in_200=ErrorsIn200(("/graphql",), _graphql_status),
    )
