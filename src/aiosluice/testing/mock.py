"""What aioresponses needs in order to build a response on aiohttp 3.14."""

from types import SimpleNamespace
from typing import Any

from aiohttp import ClientResponse


class MockResponse(ClientResponse):
    """The `response_class` to give aioresponses, which leaves out an argument aiohttp requires."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("stream_writer", SimpleNamespace(output_size=0))
        super().__init__(*args, **kwargs)
