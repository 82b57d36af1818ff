"""Whose job it is, and how its requests are to be sent."""

from __future__ import annotations

from typing import Any, NamedTuple

from .._core.limits import UNCAPPED
from .._http import CallOptions

_POLL_KEYWORDS = ("headers", "ssl", "proxy")


class Owner(NamedTuple):
    """A job's id means something only together with this."""

    key: str | None
    account: str | None


class Caller(NamedTuple):
    owner: Owner
    options: CallOptions
    keywords: dict[str, Any]  # the HTTP library's

    def for_polls(self) -> Caller:
        """Polls keep a submit's credentials and route, and nothing else of it.

        They free slots that every tenant needs, so a tenant's cap does not hold them up.
        """
        keywords = {name: self.keywords[name] for name in _POLL_KEYWORDS if name in self.keywords}
        tenant = None if self.options.tenant is None else UNCAPPED
        options = CallOptions(self.options.api_key, self.options.account, tenant)
        return Caller(self.owner, options, keywords)
