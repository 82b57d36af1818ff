"""The transport, written once for httpx and httpx2, and for their sync and async clients."""

from .library import Library
from .transport import BaseTransport

__all__ = ["BaseTransport", "Library"]
