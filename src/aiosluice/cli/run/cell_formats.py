"""A workbook's number or date as the text that its number format shows (ECMA-376, 18.8.31).

What depends on the reader's regional settings is given in a neutral form: a point for decimals,
English names of months, and ISO 8601 for the built-in short and long dates.
"""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import lru_cache
from typing import Any

# openpyxl's names for the formats that follow the regional settings, and what is shown for them.
REGIONAL = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|e[+-]|(?<=s)\.0+|y+|m+|d+|h+|s+|.', re.IGNORECASE
)
_DATE_FIELDS = {"mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A", "yyyy": "%Y", "yy": "%y"}
_DIGITS = ("0", "#", "?")
_DAY_ZERO = date(1899, 12, 30)


def shown(value: Any, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(
            Decimal(f"{value:.15g}" if isinstance(value, float) else value), number_format
        )
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        text = f"{'-' * (value < timedelta())}{minutes // 60}:{minutes % 60:02}"
        return f"{text}:{seconds:02}" if seconds or "s" in number_format.lower() else text
    if isinstance(value, time):
        value = datetime.combine(_DAY_ZERO, value)
    elif not isinstance(value, datetime):
        value = datetime.combine(value, time())
    return _moment(value, number_format)


@lru_cache(256)
def _sections(number_format: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency and a locale, as in [$€-410]
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in "[_*":  # a colour, or padding
        return ""
    return token[1:-1] if token[0] == '"' else token.removeprefix("\\")


def _number(value: Decimal, number_format: str) -> str:
    general = f"{value.normalize():f}" if value and -20 < value.adjusted() < 21 else f"{value:g}"
    sections = _sections(number_format)
    which = 1 if value < 0 else 2 if value == 0 else 0
    tokens = sections[which] if which < len(sections) else sections[0]
    sign = "-" if value < 0 and len(sections) == 1 else ""
    is_unusual = any(
        t.lower() in ("e+", "e-", "/", "@") or t[:2] in ("[<", "[>", "[=") for t in tokens
    )
    if number_format == "General" or is_unusual or not tokens or not value.is_finite():
        return general
    if not any(token in _DIGITS for token in tokens):
        parts = (general.lstrip("-") if t.lower() == "general" else _literal(t) for t in tokens)
        return sign + "".join(parts).strip()
    text = _filled(abs(value), tokens).strip()
    is_minus_zero = sign and text == _filled(Decimal(0), tokens).strip()
    return text if is_minus_zero else sign + text


def _filled(value: Decimal, tokens: list[str]) -> str:
    """Put the digits of a number in the places that the format has for them."""
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    point = tokens.index(".") if "." in tokens else len(tokens)
    before, after = [at for at in places if at < point], [at for at in places if at > point]
    commas = [at for at, token in enumerate(tokens) if token == ","]
    thousands = sum(at > places[-1] for at in commas)  # each comma after the digits divides
    with localcontext(rounding=ROUND_HALF_UP):
        scaled = value.scaleb(2 * tokens.count("%") - 3 * thousands)
        whole, _, decimals = f"{scaled:.{len(after)}f}".partition(".")
    whole = whole.lstrip("0").zfill(sum(tokens[at] == "0" for at in before))
    decimals = decimals.rstrip("0").ljust(sum(tokens[at] == "0" for at in after), "0")
    if whole and any(places[0] < at < places[-1] for at in commas):
        whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
    parts = ["" if token in (*_DIGITS, ",") else _literal(token) for token in tokens]
    for at in reversed(before[1:]):
        whole, parts[at] = whole[:-1], whole[-1:]
    first = before[0] if before else point
    parts[first] = whole + parts[first]
    for at, digit in zip(after, decimals, strict=False):
        parts[at] = digit
    return "".join(parts)


def _moment(value: datetime, number_format: str) -> str:
    if number_format == "General":
        return value.isoformat(" ").removesuffix(" 00:00:00")
    is_long_date = number_format.lower().startswith(("[$-f800]", "[$-x-sysdate]"))
    tokens = _sections(
        "yyyy-mm-dd" if is_long_date else REGIONAL.get(number_format, number_format)
    )[0]
    codes = [token.lower() for token in tokens]
    if not any(code.startswith(".0") for code in codes) and value.date() < date.max:
        value += timedelta(milliseconds=500)  # A sheet rounds to the second.
    hour = (value.hour - 1) % 12 + 1 if "am/pm" in codes else value.hour
    numbers = {"d": value.day, "m": value.month, "h": hour, "s": value.second}
    parts = []
    for at, code in enumerate(codes):
        if code == "am/pm":
            parts.append("AM" if value.hour < 12 else "PM")
        elif code.startswith(".0"):
            parts.append(f".{value.microsecond:06}"[: len(code)])
        elif code[0] not in "ymdhs":
            parts.append(_literal(tokens[at]))
        elif code[0] == "y" or code[:4] in _DATE_FIELDS:
            parts.append(value.strftime(_DATE_FIELDS.get(code[:4], "%Y")))
        else:
            number = value.minute if _is_minutes(codes, at) else numbers[code[0]]
            parts.append(str(number).zfill(len(code)))
    return "".join(parts).strip()


def _is_minutes(codes: list[str], at: int) -> bool:
    """`m` is the month, except after hours or before seconds."""
    before = [code[0] for code in codes[:at] if code[0] in "ymdhs"]
    after = [code[0] for code in codes[at + 1 :] if code[0] in "ymdhs"]
    return codes[at][0] == "m" and (before[-1:] == ["h"] or after[:1] == ["s"])
