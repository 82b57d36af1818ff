"""One call's life, for every HTTP library: cost, admit, send, read, settle, retry."""

from .attempt import Attempt
from .call import Call
from .client import Client
from .group import GroupCall
from .legs import Leg, Standing
from .options import CallKeywords, CallOptions, CommonKeywords, Handler, Response
from .origin import Origin, origin_of
from .pooled import PooledCall
from .pricing import Pricing, Quote
from .sender import IDEMPOTENT, Sender, SendError

__all__ = [
    "IDEMPOTENT",
    "Attempt",
    "Call",
    "CallKeywords",
    "CallOptions",
    "Client",
    "CommonKeywords",
    "GroupCall",
    "Handler",
    "Leg",
    "Origin",
    "PooledCall",
    "Pricing",
    "Quote",
    "Response",
    "SendError",
    "Sender",
    "Standing",
    "origin_of",
]
