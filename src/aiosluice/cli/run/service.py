"""From the options to a session with the service."""

import inspect
from dataclasses import replace
from typing import Any

import aiohttp
import click

from ... import Rate, Session, Slots, providers
from ..._core.events import Hook
from .jobs import ACTIVE, job_slots
from .messages import CannotStart, say
from .options import Options
from .recipe import check_url


def open_session(given: Options, key: str, hook: Hook) -> Session:
    settings: dict[str, Any] = {"api_key": key or None, "store": given.store, "on_event": hook}
    if given.timeout:
        settings["timeout"] = aiohttp.ClientTimeout(given.timeout)
    if given.provider == "anthropic":
        settings["headers"] = {"anthropic-version": "2023-06-01"}
    try:
        provider = _with_jobs(_provider(given), given)
        base_url = _base_url(given, provider)
        if given.poll is not None:
            if "{id}" not in given.poll:
                raise ValueError("--poll must hold {id}, as in --poll '/v1/jobs/{id}'.")
            check_url(given.poll, base_url)
        return Session(provider, base_url, **settings)
    except (ValueError, ImportError) as error:
        raise CannotStart(str(error)) from error


def _provider(given: Options) -> providers.Provider:
    names = "requests", "tokens", "per", "fit_max_tokens"
    settings = {name: value for name in names if (value := getattr(given, name))}
    make = getattr(providers, given.provider.replace("-", "_")) if given.provider else _any_api
    for name in settings.keys() - inspect.signature(make).parameters.keys():
        where = f"--provider {given.provider}" if given.provider else "an API with no --provider"
        raise CannotStart(f"--{name.replace('_', '-')} does not apply to {where}.")
    provider: providers.Provider = make(**settings)
    auth = providers.Auth(given.auth_header, "") if given.auth_header else provider.auth
    # Whether a call that may have been billed is sent again is for the user to say.
    return replace(provider, auth=auth, resend=False)


def _with_jobs(provider: providers.Provider, given: Options) -> providers.Provider:
    rules, limits = provider.jobs, provider.limits
    rules = replace(
        rules,
        id_field=given.id_field or rules.id_field,
        status_field=given.status_field or rules.status_field,
        active=(*rules.active, *ACTIVE, *given.active),
    )
    if given.poll and (given.jobs or job_slots(provider) is None):
        others = (limit for limit in limits if limit.unit != "jobs")
        limits = (*others, Slots(given.jobs or given.concurrency, "jobs"))
    return replace(provider, limits=limits, jobs=rules)


def _base_url(given: Options, provider: providers.Provider) -> str:
    if given.base_url is not None:
        return given.base_url
    if provider.base_url is None:
        why = f" The preset {given.provider} has none of its own." if given.provider else ""
        raise click.UsageError(f"Missing option '--base-url'.{why}")
    say(f"Base URL: {provider.base_url}")
    return provider.base_url


def _any_api(requests: int = 0, tokens: int = 0, per: float = 60) -> providers.Provider:
    limits = [Rate(n, per, unit) for unit, n in (("requests", requests), ("tokens", tokens)) if n]
    return providers.Provider("api", *limits, tokens=providers.Tokens() if tokens else None)
