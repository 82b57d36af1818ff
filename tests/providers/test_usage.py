"""Finding the usage in a reply."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st
from support import (
    EVENTS,
)

from aiosluice.providers._usage import Usage, UsageReader


@given(st.lists(st.integers(0, len(EVENTS)), max_size=8), st.integers(0, 70_000))
def test_usage_is_found_however_the_chunks_fall(cuts, padding):
    reader, edges = UsageReader(), [0, *sorted(cuts), len(EVENTS)]
    reader.feed(b":" * max(padding, 65_536 - padding % 300) + b"\n")
    for begin, end in pairwise(edges):
        reader.feed(EVENTS[begin:end])
    assert reader.result(False) == (Usage(10, 32, 42), True)
