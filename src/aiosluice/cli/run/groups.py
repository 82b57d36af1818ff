"""Several rows in one call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from ..._core import jsontext
from ...errors import NeverFits
from .recipe import RowCall, compact
from .replies import RawReply

USAGE_FIELDS = ("usage", "usageMetadata")
MOST_OPEN = 100  # groups being filled at once, when rows of different kinds are mixed


class Grouping(Protocol):
    """One way for rows to share a call."""

    size: int  # the most rows in a call

    def kind(self, url: str, body: dict[str, Any]) -> str | None:
        """Equal for rows that can share a call, and None for a row that cannot."""

    def join(self, url: str, bodies: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """The body of the shared call."""

    def split(self, reply: RawReply, rows: int) -> Sequence[Any]:
        """Each row's own reply, or None for a row that got no answer."""

    def dump(self, part: Any) -> str:
        """A row's own reply as JSON."""

    def may_pass_if_smaller(self, refusal: RawReply) -> bool:
        """Whether one row, or the size of the group, may be why it was refused."""


class RowGroup:
    """The rows of one call. Most groups have one row, and no grouping."""

    __slots__ = ("body", "calls", "grouping")

    def __init__(self, calls: Sequence[RowCall], grouping: Grouping | None = None) -> None:
        self.calls, self.body = calls, calls[0].body
        self.grouping = grouping if len(calls) > 1 else None
        if self.grouping:
            bodies = [jsontext.load(call.body or b"") for call in calls]
            self.body = compact(self.grouping.join(calls[0].url, bodies)).encode()

    def share_out(self, reply: RawReply) -> tuple[list[tuple[RowCall, RawReply]], list[RowCall]]:
        """Give the rows that the reply answers, each with its part, and the other rows."""
        assert self.grouping
        answered: list[tuple[RowCall, RawReply]] = []
        missing, rows = [], len(self.calls)
        for call, part in zip(self.calls, self.grouping.split(reply, rows), strict=True):
            if part is None:
                missing.append(call)
                continue
            if answered:  # Only the first row has the usage, so that sums stay right.
                part = {name: value for name, value in part.items() if name not in USAGE_FIELDS}
            answered.append((call, reply.share(part, self.grouping.dump(part), rows)))
        return answered, missing

    def smaller(self, calls: Sequence[RowCall]) -> list["RowGroup"]:
        """Some of its rows, in groups of about half its size at most."""
        size = min((len(self.calls) + 1) // 2, self.grouping.size if self.grouping else 1)
        starts = range(0, len(calls), size)
        return [RowGroup(calls[start : start + size], self.grouping) for start in starts]


def grouped(
    calls: Iterable[RowCall], groupings: Sequence[Grouping], quote: Callable[..., object]
) -> Iterator[RowGroup]:
    """Put the rows in groups that fit the limits."""
    if not groupings:
        yield from (RowGroup([call]) for call in calls)
        return
    filling: dict[str, tuple[list[RowCall], Grouping]] = {}
    for call in calls:
        kind, grouping = _kind(call, groupings)
        if grouping is None:
            yield RowGroup([call])
            continue
        members, _ = filling.setdefault(kind, ([], grouping))
        members.append(call)
        if len(members) >= grouping.size:
            yield from _fitting(RowGroup(*filling.pop(kind)), quote)
        elif len(filling) > MOST_OPEN:
            yield from _fitting(RowGroup(*filling.pop(next(iter(filling)))), quote)
    for members, grouping in filling.values():
        yield from _fitting(RowGroup(members, grouping), quote)


def _kind(call: RowCall, groupings: Sequence[Grouping]) -> tuple[str, Grouping | None]:
    if call.method == "POST" and call.body:
        body = jsontext.load(call.body)
        for number, grouping in enumerate(groupings):
            if (kind := grouping.kind(call.url, body)) is not None:
                return f"{number} {call.url} {kind}", grouping
    return "", None


def _fitting(group: RowGroup, quote: Callable[..., object]) -> Iterator[RowGroup]:
    try:
        if group.grouping:
            quote("POST", group.calls[0].url, json=jsontext.load(group.body or b""))
    except NeverFits:
        for part in group.smaller(group.calls):
            yield from _fitting(part, quote)
    else:
        yield group
