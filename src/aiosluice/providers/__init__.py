"""A preset for each service, and the parts to describe another. No I/O and no clock."""

from .._core.feedback import Reading
from ._anthropic import anthropic
from ._backresto import backresto
from ._base import Auth, Jobs, Provider, Reply, Request, Retry, Tokens, Verdict, judge
from ._caching import Block
from ._endpoints import Endpoint
from ._gemini import gemini
from ._openai import openai
from ._samsa import samsa
from ._usage import Usage
from ._userbot import userbot, userbot_platform

__all__ = [
    "Auth",
    "Block",
    "Endpoint",
    "Jobs",
    "Provider",
    "Reading",
    "Reply",
    "Request",
    "Retry",
    "Tokens",
    "Usage",
    "Verdict",
    "anthropic",
    "backresto",
    "gemini",
    "judge",
    "openai",
    "samsa",
    "userbot",
    "userbot_platform",
]
