"""How amounts, limits and other people's text appear in messages."""

from __future__ import annotations

from math import inf


def figure(amount: float) -> str:
    """An amount as messages show it: 60,000 or 0.25."""
    return f"{amount:,.3f}".rstrip("0").rstrip(".")


def describe(limit: float, unit: str, per: float | None) -> str:
    """A limit in words: "500 requests per 60 s", or "5 jobs at a time"."""
    size = figure(limit) if limit < inf else "an unknown number of"
    return f"{size} {unit} at a time" if per is None else f"{size} {unit} per {figure(per)} s"


def escape(text: str) -> str:
    """Spell out control characters, so that text stays text in a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
