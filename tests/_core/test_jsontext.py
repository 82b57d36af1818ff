"""The fast JSON means what the standard library's does."""

import datetime
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aiosluice._core.jsontext import dump, load

TEXTS = st.text(st.characters(exclude_categories=()))
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | TEXTS
DOCUMENTS = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(LEAVES, inner),
    max_leaves=8,
)


@given(DOCUMENTS)
def test_any_document_is_written_and_read_alike(document):
    theirs = json.dumps(document)
    assert repr(json.loads(dump(document))) == repr(load(theirs)) == repr(json.loads(theirs))


@pytest.mark.parametrize("value", [{1}, b"x", datetime.date(2020, 1, 1), object()])
def test_what_is_not_json_is_refused(value):
    with pytest.raises(TypeError, match="not JSON serializable"):
        dump({"a": value})


@pytest.mark.parametrize(
    "text",
    [b"1e999", b"1" * 40, b'{"a": 1, "a": 2}', b"\xef\xbb\xbf[1]", '["é"]'.encode("utf-16"), b"-0"],
)
def test_odd_texts_are_read_alike(text):
    assert repr(load(text)) == repr(json.loads(text))
