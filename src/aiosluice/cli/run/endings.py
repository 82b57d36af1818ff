"""The ways that a call ends, and the outcome that each gives to its rows."""

from collections.abc import Sequence

import aiohttp

from ...errors import NeverFits, QuotaExhausted, RetriesExhausted, SluiceError
from .flights import Flight, failed_after_work
from .lines import REFUSED, SAVED, UNKNOWN
from .recipe import RowCall
from .replies import RawReply
from .results import Result

UNSENT = aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError
FAILURES = SluiceError, aiohttp.ClientError, TimeoutError


def answered(flight: Flight, reply: RawReply, state: int, why: str) -> Sequence[RowCall]:
    """Give the rows to ask again."""
    status, calls, grouping = reply.status, flight.group.calls, flight.group.grouping
    if state == SAVED and grouping:
        shares, missing = flight.group.share_out(reply)
        flight.all.save([Result(call, SAVED, share) for call, share in shares])
        return missing
    if state == SAVED:
        save(flight, SAVED, reply)
        return ()
    if state == REFUSED and flight.failed:
        state, why = UNKNOWN, "after an attempt that may have run"
    if state == REFUSED and grouping and grouping.may_pass_if_smaller(reply):
        return calls
    # A 403 may be about one row or one model, so it stops only a run that has saved nothing.
    if status in (401, 402) or (status == 403 and not flight.all.results.counts[SAVED]):
        flight.all.stop(f"the server answered {status}. Check AIOSLUICE_API_KEY and its credit.")
    shown = reply.text if reply.is_text else "(not text)"
    reason = f"HTTP {status} {why}: {shown}" if why else f"HTTP {status} {shown}"
    save(flight, state, reply, reason)
    return ()


def failed(flight: Flight, error: Exception) -> None:
    """The call raised one of `FAILURES`."""
    unknown, reply = flight.may_have_run, None
    if isinstance(error, RetriesExhausted | QuotaExhausted) and error.status:
        reply = RawReply(error.status, error.request_id, error.body.encode(), error.body)
    match error:
        case NeverFits():
            pass
        case RetriesExhausted(sent=True):
            dropped = not error.status and not isinstance(error.__cause__, UNSENT)
            unknown |= dropped or failed_after_work(error.status)
        case SluiceError() | aiohttp.ClientConnectorError():
            flight.all.stop(str(error))  # The next row would fare no better.
        case _:
            unknown = True
    save(flight, UNKNOWN if unknown else REFUSED, reply, str(error) or "timed out")


def abandoned(flight: Flight) -> None:
    """The call was cancelled. If nothing may have run, its rows stay unsent."""
    if flight.is_on_wire:
        save(flight, UNKNOWN, None, "abandoned in flight")
    elif flight.may_have_run:
        save(flight, UNKNOWN, None, "stopped after an attempt that may have run")


def save(flight: Flight, state: int, reply: RawReply | None, reason: str = "") -> None:
    """Give all the rows of a call the same outcome. Only the first keeps the reply."""
    first, *others = flight.group.calls
    flight.all.save(
        [Result(first, state, reply, reason), *(Result(c, state, None, reason) for c in others)]
    )
