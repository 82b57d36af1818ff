"""A preset for each service, and the parts to describe another. No I/O and no clock."""

from .._core.feedback import Reading
from ._anthropic import anthropic
from ._azure import azure_openai
from ._backresto import backresto
from ._base import Auth, Jobs, Provider, Request, Retry, Tokens
from ._caching import PromptBlock
from ._endpoints import Endpoint
from ._gemini import gemini
from ._github import github
from ._groq import groq
from ._hidden import ErrorsIn200
from ._openai import openai
from ._openrouter import openrouter
from ._replies import Reply, Ruling, Verdict, judge
from ._samsa import samsa
from ._usage import Usage
from ._userbot import userbot, userbot_platform

__all__ = [
    "Auth",
    "Endpoint",
    "ErrorsIn200",
    "Jobs",
    "PromptBlock",
    "Provider",
    "Reading",
    "Reply",
    "Request",
    "Retry",
    "Ruling",
    "Tokens",
    "Usage",
    "Verdict",
    "anthropic",
    "azure_openai",
    "backresto",
    "gemini",
    "github",
    "groq",
    "judge",
    "openai",
    "openrouter",
    "samsa",
    "userbot",
    "userbot_platform",
]
