"""BackResto."""

from __future__ import annotations

from .._core.errors import NeverFits
from ._base import Auth, Provider, Request, published
from ._headers import number

PAGE = 100


def _check_page(request: Request) -> None:
    for text in request.url.query.getall("limit", ()):
        if (size := number(text) or 0) > PAGE:
            message = f"asks for {size:,.0f} records but backresto allows limit={PAGE} at most."
            raise NeverFits(message, unit="records", needed=size, limit=PAGE)


def backresto(requests: float | None = None, per: float = 60, *, auth: Auth = Auth()) -> Provider:
    """300 requests a minute for each key. A refused request spends budget too."""
    limit = published(requests, 300, per, "requests", "key")
    return Provider("backresto", limit, auth=auth, refusals_count=True, cost=_check_page)
