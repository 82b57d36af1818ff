"""Several sessions, models or keys behind one line."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Unpack
from weakref import WeakKeyDictionary

from aiohttp import ClientResponse, ClientSession
from multidict import CIMultiDict
from yarl import URL

from .._core.errors import NeverFits
from .._core.runtime import clock
from .._http import CallOptions, Leg, PooledCall, Standing
from .._limiter import Status
from .._reuse import fetch_method
from .body import Body
from .dispatch import Handling
from .gateway import read_whole, whole
from .internals import serializers_of
from .options import RequestOptions
from .pending import PendingResponse
from .redirects import CREDENTIALS
from .sender import AiohttpSender
from .session import Session
from .target import Target, model_in_path, with_model
from .urls import is_absolute, join
from .verbs import Verbs

_NO_OPTIONS = CallOptions()
_LARGEST_READ = 100_000_000  # bytes of `data` that are parsed, to price it and to write a model in
_FOR_ONE_TARGET = ("api_key", "account", "auth", "cookies", "upload_tracker")


@dataclass(frozen=True)
class TargetStatus:
    """One target of a pool. `resting` is for how much longer it is passed over, if it is spent."""

    target: Target
    answered: int
    resting: float

    def __str__(self) -> str:
        rest = f"; passed over for {self.resting:.0f} s more" if self.resting else ""
        return f"{self.target}: {self.answered:,} answered{rest}"


@dataclass(frozen=True)
class PoolStatus(Status):
    """Each of a pool's budgets once, and its targets. `limits` are those of all the budgets."""

    budgets: tuple[Status, ...] = ()
    targets: tuple[TargetStatus, ...] = ()
    calls_waiting: int = 0

    @property
    def waiting(self) -> int:
        """How many of the pool's calls wait. Each is also in the count of every target's limit."""
        return self.calls_waiting

    def __str__(self) -> str:
        head = "\n  ".join([f"pool: {self.waiting:,} waiting", *map(str, self.targets)])
        return "\n".join([head, *map(str, self.budgets)])


class Pool(Verbs):
    """Sends each call to the first of its targets that has room for it.

    A target that is throttled, failing or spent is passed over, and tried again in time. URLs must
    be relative, and keys are given to the targets, never to a call. A pool does not own its
    sessions, and needs no closing.

    Args:
        targets: In order of preference. Each is a `Target`, or a bare `Session`.
    """

    def __init__(self, *targets: Target | Session) -> None:
        if not targets:
            raise ValueError("a pool needs at least one Target or Session")
        self.targets = tuple(each if isinstance(each, Target) else Target(each) for each in targets)
        self._targets = {
            Standing(f"{number}. {target}", target.after): target
            for number, target in enumerate(self.targets, 1)
        }
        self._credentials = {*CREDENTIALS, *(t.session.provider.auth.header for t in self.targets)}
        self._calls: set[PooledCall[ClientResponse]] = set()
        self._answered_by: WeakKeyDictionary[ClientResponse, Target] = WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"<Pool of {'; '.join(map(str, self.targets))}>"

    async def fetch(
        self,
        url: str | URL,
        *,
        method: str | None = None,
        cache: bool = True,
        on_target: Callable[[Target], object] | None = None,
        **options: Unpack[RequestOptions],
    ) -> Any:
        """As `Session.fetch`, but no cache is used. `on_target` is told which target answered."""
        method = fetch_method(method, options, cache)
        response, body = await read_whole(
            self._request(method, url, {**options, "raise_for_status": False})
        )
        target = self.target_of(response)
        if on_target:
            on_target(target)
        return whole(response, body, target.session._signer).document(target.session.provider.name)

    def target_of(self, response: ClientResponse) -> Target:
        """The target that gave this response."""
        if response not in self._answered_by:
            raise ValueError("the response did not come from this pool")
        return self._answered_by[response]

    async def status(self) -> PoolStatus:
        """The limits of every budget behind the pool, and what each target has answered."""
        budgets: dict[object, Status] = {}
        for origin in dict.fromkeys(t.session._dispatcher.origin for t in self.targets):
            status = await origin.status()
            earlier = budgets.get(name := (origin.store, status.name), status)
            rows = {(r.scope, r.unit, r.per, r.burst): r for r in (*earlier.limits, *status.limits)}
            budgets[name] = replace(status, limits=tuple(rows.values()))
        return PoolStatus(
            "pool",
            tuple(row for status in budgets.values() for row in status.limits),
            budgets=tuple(budgets.values()),
            targets=tuple(
                TargetStatus(target, standing.answered, max(0, standing.rests_until - clock()))
                for standing, target in self._targets.items()
            ),
            calls_waiting=sum(call.is_waiting for call in list(self._calls)),
        )

    def _request(self, method: str, url: str | URL, keywords: Any) -> PendingResponse:
        return PendingResponse(self._send(method, url, _NO_OPTIONS.in_context(), keywords))

    async def _send(
        self, method: str, url: str | URL, options: CallOptions, keywords: dict[str, Any]
    ) -> ClientResponse:
        self._check(url, keywords)
        handling, options = Handling.taken_from(keywords), options.taking(keywords)
        json, data = keywords.pop("json", None), keywords.pop("data", None)
        senders: dict[Standing, AiohttpSender] = {}
        legs: dict[Standing, Leg[ClientResponse] | Exception] = {}
        shared = Body.of_data(json, data)
        bodies = _Bodies(shared)
        try:
            json = await shared.document(_LARGEST_READ) if shared else json
            self._check_vectors(method, url, json)
            for standing, target in self._targets.items():
                try:
                    made = await _leg(target, method, url, json, bodies, options, dict(keywords))
                    senders[standing], legs[standing] = made
                except (NeverFits, RuntimeError) as error:  # too large for it, or it is closed
                    legs[standing] = error
            self._calls.add(call := PooledCall(legs, options.max_wait))
            try:
                standing, leg, response = await call.run()
            finally:
                self._calls.discard(call)
            target = self._targets[standing]
            dispatcher = target.session._dispatcher
            response = await dispatcher.conclude(senders[standing], leg, response, handling)
            self._answered_by[response] = target
            return response
        finally:
            for sender in senders.values():
                sender.close()
            if shared:
                await shared.release()

    def _check(self, url: str | URL, keywords: dict[str, Any]) -> None:
        """Refuse what is meant for one server, as it would be sent to any of them."""
        if is_absolute(url):
            raise ValueError("a pool's URL must be relative, since each target has its own base")
        for name in _FOR_ONE_TARGET:
            if keywords.get(name) is not None:
                raise TypeError(f"a pool's call takes no {name}, which is for one target alone")
        if headers := keywords.get("headers"):
            headers = keywords["headers"] = CIMultiDict(headers)
            for name in self._credentials:
                if name in headers:
                    raise ValueError(
                        f"a pool's call takes no {name} header, which would go to any target: "
                        "give it to the session, or api_key to the Target"
                    )

    def _check_vectors(self, method: str, url: str | URL, json: Any) -> None:
        action = str(url).partition("?")[0].rstrip("/").rpartition("/")[2]
        if method != "POST" or "embed" not in action.lower():
            return
        asked = json.get("model") if isinstance(json, Mapping) else None
        models = {str(t.model or model_in_path(t, method, url) or asked) for t in self.targets}
        if len(models) > 1:
            raise ValueError(
                f"vectors of different models do not mix, and this pool has {sorted(models)}: "
                "send embeddings through a session, or a pool of one model"
            )


class _Bodies:
    """One call's body for each target. Targets that are sent the same bytes share one."""

    def __init__(self, data: Body | None) -> None:
        self.data = data  # the caller's, which is sent as it is unless a model is written into it
        self._written: dict[Hashable, Body | None] = {}

    def of(self, http: ClientSession, json: Any, model: str | None) -> Body | None:
        """`model` has been written into `json`, unless it is None."""
        if self.data and model is None:
            return self.data
        if (name := (model, serializers_of(http))) not in self._written:
            self._written[name] = Body.of(http, json, None)
        return self._written[name]


async def _leg(
    target: Target,
    method: str,
    url: str | URL,
    json: Any,
    bodies: _Bodies,
    options: CallOptions,
    keywords: dict[str, Any],
) -> tuple[AiohttpSender, Leg[ClientResponse]]:
    session, dispatcher = target.session, target.session._dispatcher
    http, rules = dispatcher.open_http(), session.provider.tokens
    has_body = bool(bodies.data) or json is not None
    url, own = with_model(target, method, url, json, has_body=has_body)
    body = bodies.of(http, own, None if own is json else target.model)
    if body is not bodies.data and "headers" in keywords:
        keywords["headers"] = CIMultiDict(keywords["headers"] or ())
        keywords["headers"].popall("Content-Length", None)
    if body and rules and rules.fit:  # it is written out again later, so it needs a copy
        own = await body.document(session.provider.max_body)
    account = session._options.account if target.account is None else target.account
    model = target.model or options.model
    options = replace(options, api_key=target.api_key, account=account, model=model)
    address, origin = join(dispatcher.base, url)
    sender = AiohttpSender(http, method, address, body, keywords)
    leg = dispatcher.call(sender, origin, own, options, Leg)
    assert isinstance(leg, Leg)
    return sender, leg
