import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from multidict import CIMultiDict

from aiosluice.providers._headers import LONGEST, Reading, read_budget, retry_after

DATE = "Sun, 06 Nov 2033 08:49:37 GMT"
EPOCH = 2014879777
OUR_CLOCK = EPOCH + 3600  # an hour fast


def headers(text):
    return CIMultiDict([("Date", DATE), *(line.split(": ", 1) for line in text.splitlines())])


@pytest.mark.parametrize(
    ("value", "wait"),
    [
        ("12", 12),
        (" 0.5 ", 0.5),
        ("0", None),
        ("500ms", 0.5),
        ("6m0s", 360),
        ("1h2m59.5s", 3779.5),
        ("Sun, 06 Nov 2033 08:50:07 GMT", 30),
        ("Sunday, 06-Nov-33 08:50:07 GMT", 30),
        ("Sun Nov  6 08:50:07 2033", 30),
        ("2033-11-06T09:50:07+01:00", 30),
        ("2033-11-06T08:49:30Z", None),
        (str(EPOCH + 30), 30),
        (f"{EPOCH + 30}500", 30.5),
        *(
            (junk, None)
            for junk in ("-1", "nan", "inf", "1e999", "soon", "", "١٢", "9" * 500, "99999999")
        ),
    ],
)
def test_retry_after(value, wait):
    assert retry_after(headers(f"Retry-After: {value}"), OUR_CLOCK) == wait


def test_milliseconds_win_and_our_clock_serves_without_a_date():
    assert retry_after(headers("Retry-After: 9\nretry-after-ms: 250"), 0) == 0.25
    assert retry_after({"retry-after": str(EPOCH + 5)}, EPOCH) == 5


@pytest.mark.parametrize(
    ("text", "readings"),
    [
        (
            f"X-RateLimit-Limit: 60\nX-RateLimit-Remaining: 41\nX-RateLimit-Reset: {EPOCH + 9}",
            [("requests", 41, 60, 9, None, False, None, True)],
        ),
        ("X-Rate-Limit-Remaining: 4\nX-Rate-Limit-Reset: 3", [("requests", 4, None, 3)]),
        (
            f"X-RateLimit-Remaining: 0\nX-RateLimit-Reset: {EPOCH}.5\nX-RateLimit-Reset-After: 64.5",
            [("requests", 0, None, 64.5)],
        ),
        (
            "x-ratelimit-limit-tokens: 900\nx-ratelimit-remaining-tokens: 70\nx-ratelimit-reset-tokens: 6ms",
            [("tokens", 70, 900, 0.006, None, True)],
        ),
        (
            "x-ratelimit-remaining-tokens: 70\nx-ratelimit-remaining-project-tokens: 9",
            [("tokens", 9, None, None, None, True)],
        ),
        (
            "x-ratelimit-limit-tokens: -1\nx-ratelimit-remaining-tokens: -1\nx-ratelimit-reset-tokens: 0",
            [],
        ),
        (
            "anthropic-ratelimit-output-tokens-limit: 8000\nanthropic-ratelimit-output-tokens-remaining: 7000\n"
            "anthropic-ratelimit-output-tokens-reset: 2033-11-06T08:49:45Z",
            [("output_tokens", 7000, 8000, 8, None, True, None, True)],
        ),
        ('RateLimit: "default";a=50;w=30', [("requests", 50, None, 30)]),
        (
            'RateLimit: "burst";r=50;t=30\nRateLimit: daily;r=7;t=900\n'
            'RateLimit-Policy: "burst";q=100;w=60,"daily";q=1000;w=86400',
            [("requests", 50, 100, 30, 60), ("requests", 7, 1000, 900, 86_400)],
        ),
        (
            "x-ratelimit-remaining-req-minute: 5\nx-ratelimit-remaining-tokens-day: 9",
            [("tokens", 9, None, None, 86_400), ("requests", 5, None, None, 60)],
        ),
        (
            "x-ratelimit-remaining-requests: 5\nx-ratelimit-reset-requests: 7\n"
            "x-ratelimit-renewalperiod-requests: 10",
            [("requests", 5, None, 7, 10)],
        ),
        (
            "X-RateLimit-Remaining: 4\nX-RateLimit-Resource: search",
            [("requests", 4, None, None, None, False, "search")],
        ),
        (
            "X-RateLimit-Remaining: 4\nX-RateLimit-Bucket: abcd",
            [("requests", 4, None, None, None, False, "abcd")],
        ),
        ('RateLimit: "b";r=5;t=3\nRateLimit-Policy: "b";q=9;qu="content-bytes"', []),
        (
            "RateLimit: limit=100, remaining=50, reset=5\nRateLimit-Policy: 100;w=60",
            [("requests", 50, 100, 5, 60)],
        ),
        (
            "RateLimit-Limit: 100\nRateLimit-Remaining: 50\nRateLimit-Reset: 10\nRateLimit-Policy: 100;w=60",
            [("requests", 50, 100, 10, 60)],
        ),
        ("RateLimit-Limit: 12, 12;w=1\nRateLimit-Remaining: 6", [("requests", 6, 12)]),
        ('RateLimit: "default";r=-1;t=3', []),
        ("X-RateLimit-Remaining: 4\nAge: 30", []),
        ("X-RateLimit-Remaining: lots", []),
    ],
)
def test_budget_dialects(text, readings):
    assert read_budget(headers(text), OUR_CLOCK) == [Reading(*reading) for reading in readings]


NAMES = [
    "Date",
    "Retry-After",
    "retry-after-ms",
    "RateLimit",
    "RateLimit-Policy",
    "X-RateLimit-Remaining",
    "X-RateLimit-Reset",
    "X-RateLimit-Limit",
]
PIECES = [
    '"a"',
    "a",
    ";",
    ",",
    "=",
    "r",
    "t",
    "w",
    "q",
    "qu",
    "limit",
    "remaining",
    "reset",
    "0",
    "-1",
    "7",
    "1.5",
    "99999999999999",
    "(",
    ")",
    "?1",
    "@1",
    ":YQ==:",
    "%",
    "ms",
    "h",
    "é",
    "Nov",
    "06:00:00",
    "+9999",
    "0001-01-01T00:00+23",
]
values = st.text(max_size=30) | st.lists(st.sampled_from([*PIECES, " ", DATE]), max_size=12).map(
    "".join
)


@settings(max_examples=600)
@given(st.lists(st.tuples(st.sampled_from(NAMES), values)))
def test_no_input_raises_or_gives_a_wrong_kind_of_wait(pairs):
    given = CIMultiDict(pairs)
    readings = read_budget(given, EPOCH)
    for wait in [retry_after(given, EPOCH), *(reading.reset for reading in readings)]:
        assert wait is None or 0 <= wait <= LONGEST
    assert all(reading.remaining >= 0 and reading.limit != 0 for reading in readings)
