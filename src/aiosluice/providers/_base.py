"""What describes a service: plain data and small pure functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, TypedDict

from yarl import URL

from .._core.feedback import Reading
from .._core.limits import Limit, Rate, check_number, check_scope
from ._caching import PromptBlock
from ._endpoints import CEILINGS, Endpoint, openai_style
from ._headers import Headers, read_budget
from ._hidden import ErrorsIn200
from ._replies import Reply, Ruling, Verdict, judge
from ._usage import Translate, Usage


@dataclass(slots=True)
class Request:
    """A request, as a provider's `cost` sees it."""

    method: str
    url: URL
    body: Any = None  # parsed, if it is JSON
    size: int | None = 0  # of the body in bytes; None if it is a stream


@dataclass(frozen=True)
class Auth:
    """Where the API key goes."""

    header: str = "Authorization"
    prefix: str = "Bearer "


@dataclass(frozen=True)
class Retry:
    """Waits begin at `backoff` seconds and double up to `longest`, plus a part of `jitter`.

    With `probe`, a refusal that gives no wait is retried when the evidence so far suggests that
    the limit has room, and the call is not given up before a window has passed.
    """

    attempts: int = 5
    backoff: float = 1.0
    longest: float = 30.0
    jitter: float = 0.3  # as a share of `backoff`
    probe: bool = False

    def __post_init__(self) -> None:
        check_number("attempts", self.attempts, zero=False)
        for name in ("backoff", "longest", "jitter"):
            check_number(name, getattr(self, name))

    def delay(self, failures: int, chance: float) -> float:
        """The wait after this many failures. `chance` is from 0 to 1."""
        doubled = min(self.backoff * 2.0 ** min(failures - 1, 60), max(self.longest, self.backoff))
        return doubled + chance * self.jitter * self.backoff


def prompt_plus_ceiling(prompt: int, ceiling: int) -> Mapping[str, float]:
    """What a call reserves, from its prompt's tokens and the most that its answer may have."""
    return {"tokens": prompt + ceiling}


def total_used(usage: Usage, model: str | None) -> Mapping[str, float]:
    """What a call is charged, from the usage that its reply reports."""
    return {"tokens": usage.total}


@dataclass(frozen=True)
class Tokens:
    """How a model API counts tokens, and where it keeps them. A dot in a field name descends."""

    ceiling: int = 0  # reserved for the answer when the call sets no `max_tokens`
    refund: bool = True  # what was reserved and not used is given back
    restamp: bool = False  # a corrected reservation counts from the call's end, not its start
    attachment: int = 1000  # reserved for each image, sound or file
    fit: bool = False  # choose `max_tokens` for calls that set none
    tokenizer: Callable[[str], int] | None = None
    reserve: Callable[[int, int], Mapping[str, float]] = field(
        default=prompt_plus_ceiling, repr=False
    )
    settle: Callable[[Usage, str | None], Mapping[str, float]] = field(
        default=total_used, repr=False
    )
    # From a request's method and path to what it spends. Its answers are remembered.
    endpoint: Callable[[str, str], Endpoint] = field(default=openai_style, repr=False)
    ceiling_fields: tuple[str, ...] = CEILINGS  # where the server reads a ceiling, the usual first
    usage_fields: tuple[str, ...] = ("usage",)  # where a reply or an event has its usage
    # From the vendor's usage object to one with the names of OpenAI or Anthropic.
    translate_usage: Translate | None = field(default=None, repr=False)
    # Where cache reads are free: from a body and its model to its blocks, if it asks for caching.
    cache: Callable[[Mapping[str, Any], str | None], Sequence[PromptBlock]] | None = field(
        default=None, repr=False
    )
    fit_option: str | None = None  # how the preset's users turn `fit` on, for a warning to quote

    def __post_init__(self) -> None:
        check_number("ceiling", self.ceiling, zero=not self.fit)
        check_number("attachment", self.attachment)
        for name in ("ceiling_fields", "usage_fields"):
            given = getattr(self, name)
            fields = (given,) if isinstance(given, str) else tuple(given)
            if not fields or not all(isinstance(each, str) and each for each in fields):
                raise ValueError(f"{name} must name one field or more: {given!r}")
            object.__setattr__(self, name, fields)

    def ceiling_field(self, endpoint: Endpoint) -> str:
        """The field in which a call to this endpoint should set its ceiling."""
        own = endpoint.ceiling_field
        return own if own and own in self.ceiling_fields else self.ceiling_fields[0]


@dataclass(frozen=True)
class Jobs:
    """How to read a job's document, and how long to follow it. A dot in a field name descends."""

    id_field: str = "id"
    status_field: str = "status"
    active: str | Sequence[str | int] = ("pending", "processing")
    failed: str | Sequence[str | int] = ("failed", "error", "cancelled", "canceled", "expired")
    deadline: float = 86_400  # a job still active this long after its submit is given up
    lapse: float = 900  # a slot that nobody follows is freed after this long
    webhook: bool = False  # ends are reported through `job_ended`, so polls are only a safety net
    safety_poll: float = 60

    def __post_init__(self) -> None:
        check_number("deadline", self.deadline, zero=False, endless=True)
        check_number("lapse", self.lapse, zero=False)
        check_number("safety_poll", self.safety_poll, zero=False)
        for name in ("active", "failed"):
            states = getattr(self, name)
            states = [states] if isinstance(states, str | int) else states
            object.__setattr__(self, name, tuple(map(str, states)))
        for name in ("id_field", "status_field"):
            if not isinstance(path := getattr(self, name), str) or not path:
                raise ValueError(f"{name} must name a field of the job's document: {path!r}")


class JobOptions(TypedDict, total=False):
    """The fields of `Jobs`, as keywords."""

    id_field: str
    status_field: str
    active: str | Sequence[str | int]
    failed: str | Sequence[str | int]
    deadline: float
    lapse: float
    webhook: bool
    safety_poll: float


@dataclass(frozen=True, init=False, repr=False)
class Provider:
    """A service: its limits, what a request costs, what a reply says and what may be retried.

    `Provider("acme", Rate(100, per=60))` is enough for most APIs.

    Args:
        name: Names the budget, together with the origin that is called.
        more, limits: Any number of `Rate` and `Slots`.
        base_url: Where a `Session` sends its calls, unless it is given another.
        scope: Whom the server's headers and 429s apply to. By default, as for the first `Rate`.
        auth, retry, jobs: Where the key goes, how to retry, and how to read a job's document.
        tokens: How a model API counts tokens. Without it, bodies are not read.
        window: The period in seconds that the budget headers describe, if it is known.
        max_body: The largest request body, in bytes.
        max_inputs, max_input_tokens: The most texts in an embeddings request, and their tokens.
        refusals_count: A 429 spends a request too. By default it does, except in a flood of them.
        shrinks: The limits are known to be right, so a 429 means that someone else spends them.
        resend: A POST that may have taken effect can be sent again.
        cost: From a `Request` to the amounts that it costs. It may raise `NeverFits`.
        judge: From a `Reply` with a status of 400 or more to a `Verdict`, or a `Ruling`.
        errors_in_200: Where a failure may come inside a 200. It too is shown to `judge`.
        readings: From a reply's headers and the wall clock to what they say about the budget.
    """

    name: str
    limits: tuple[Limit, ...]
    base_url: str | None
    scope: tuple[str, ...]
    auth: Auth
    retry: Retry
    tokens: Tokens | None
    jobs: Jobs
    window: float | None
    max_body: float
    max_inputs: float
    max_input_tokens: float
    refusals_count: bool | None
    shrinks: bool
    resend: bool
    cost: Callable[[Request], Mapping[str, float] | None] | None
    judge: Callable[[Reply], Verdict | Ruling]
    errors_in_200: ErrorsIn200 | None
    readings: Callable[[Headers, float], list[Reading]]

    def __init__(
        self,
        name: str,
        *more: Limit,
        limits: tuple[Limit, ...] = (),  # for dataclasses.replace
        base_url: str | None = None,
        scope: tuple[str, ...] | None = None,
        auth: Auth = Auth(),
        retry: Retry = Retry(probe=True),
        tokens: Tokens | None = None,
        jobs: Jobs = Jobs(),
        window: float | None = None,
        max_body: float = inf,
        max_inputs: float = inf,
        max_input_tokens: float = inf,
        refusals_count: bool | None = None,
        shrinks: bool = False,
        resend: bool = False,
        cost: Callable[[Request], Mapping[str, float] | None] | None = None,
        judge: Callable[[Reply], Verdict | Ruling] = judge,
        errors_in_200: ErrorsIn200 | None = None,
        readings: Callable[[Headers, float], list[Reading]] = read_budget,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"name must be the provider's name: {name!r}")
        for option, value, kind in [
            ("auth", auth, Auth),
            ("retry", retry, Retry),
            ("jobs", jobs, Jobs),
            ("tokens", tokens or Tokens(), Tokens),
            ("errors_in_200", errors_in_200 or ErrorsIn200(), ErrorsIn200),
        ]:
            if not isinstance(value, kind):
                raise TypeError(f"{option} must be a providers.{kind.__name__}")
        check_number("max_inputs", max_inputs, zero=False, endless=True)
        check_number("max_input_tokens", max_input_tokens, zero=False, endless=True)
        limits = (*more, *limits)
        if scope is None:
            scopes = (limit.scope for limit in limits if isinstance(limit, Rate))
            scope = next((each for each in scopes if "tenant" not in each), ("key",))
        scope = check_scope(scope)
        given = locals()
        self.__dict__.update({name: given[name] for name in self.__dataclass_fields__})

    def __repr__(self) -> str:
        limits = "".join(f", {limit!r}" for limit in self.limits)
        return f"Provider({self.name!r}{limits}, scope={self.scope}, auth={self.auth})"


def published(limit: float | None, default: float, per: float, unit: str, *scope: str) -> Rate:
    """The user's figure, or else a default that the server's own figure replaces."""
    return Rate(default if limit is None else limit, per, unit, scope, assumed=limit is None)
