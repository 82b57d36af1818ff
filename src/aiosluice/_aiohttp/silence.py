"""The default timeout of a generation call: a limit on the server's silence, not on total time."""

from __future__ import annotations

from asyncio import AbstractEventLoop, get_running_loop, timeout
from collections.abc import Awaitable

from aiohttp import ClientResponse, ClientTimeout, SocketTimeoutError
from aiohttp.client import DEFAULT_TIMEOUT
from aiohttp.client_proto import ResponseHandler

from .._http import Attempt
from .body import Body

LONGEST_SILENCE = 1800.0  # seconds; a whole answer may take this long when it is not streamed
UNWATCHED_FOR = 10.0

NO_LIMIT = ClientTimeout(total=None, sock_connect=DEFAULT_TIMEOUT.sock_connect)
READ_LIMIT = ClientTimeout(None, sock_connect=NO_LIMIT.sock_connect, sock_read=LONGEST_SILENCE)


async def limit_wait_for_continue(
    sending: Awaitable[ClientResponse], body: Body | None
) -> ClientResponse:
    """Limit the wait for "100 Continue". The other limits begin only once the body is written."""
    limit, on_writing = timeout(LONGEST_SILENCE), body.on_writing if body else None

    def continued(protocol: ResponseHandler) -> None:
        if not limit.expired():
            limit.reschedule(None)
        if on_writing:
            on_writing(protocol)

    try:
        async with limit:
            if body:
                body.on_writing = continued
            return await sending
    except TimeoutError as error:
        if limit.expired():
            raise SocketTimeoutError("Timeout on waiting for 100 Continue") from error
        raise
    finally:
        if body:
            body.on_writing = on_writing


class SilenceWatch:
    """Gives a connection the limit of `READ_LIMIT` once its call has run for a while.

    Setting that limit on every call would cost a timer for each chunk, and would not cover a server
    that never reads the request.
    """

    def __init__(self) -> None:
        # The calls whose timer is running, and its loop, which may have ended since.
        self._recent: tuple[dict[ResponseHandler, Attempt], AbstractEventLoop | None] = {}, None

    def add(self, protocol: ResponseHandler, attempt: Attempt) -> None:
        (recent, timed_on), loop = self._recent, get_running_loop()
        if not recent or timed_on is not loop:
            recent = {}
            self._recent = recent, loop
            loop.call_later(UNWATCHED_FOR, _set_limits, recent)
        recent[protocol] = attempt


def _set_limits(recent: dict[ResponseHandler, Attempt]) -> None:
    while recent:
        protocol, attempt = recent.popitem()
        if not attempt.ended:
            protocol.read_timeout = LONGEST_SILENCE
            if protocol.transport and protocol.transport.is_reading():
                protocol.start_timeout()
