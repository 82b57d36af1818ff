"""Loopback servers that enforce the four services' published limits, for tests.

They share no code with the limiter, so that a mistake in its arithmetic is not repeated by the
server that checks it. They read only the running loop's clock, and so work in virtual time.
"""

from .backresto import BackResto
from .mock import MockResponse
from .samsa import Samsa
from .server import Call, Simulator
from .userbot import Userbot
from .userbot_platform import UserbotPlatform

__all__ = ["BackResto", "Call", "MockResponse", "Samsa", "Simulator", "Userbot", "UserbotPlatform"]
