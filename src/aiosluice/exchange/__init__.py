"""One call's life, written once for every HTTP client: cost, admit, send, read, settle, retry."""

from .attempt import Attempt
from .call import Call, Failure, Terms, Wire
from .gate import Gate, Gates
from .price import Price, Quote

__all__ = ["Attempt", "Call", "Failure", "Gate", "Gates", "Price", "Quote", "Terms", "Wire"]
