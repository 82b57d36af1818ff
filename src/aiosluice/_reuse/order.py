"""One `embed` call: its texts, and what has come of each."""

from __future__ import annotations

from asyncio import Future, get_running_loop
from collections.abc import Sequence

from .._core.errors import EmbeddingFailed, SluiceError
from .vectors import Vector


class Order:
    __slots__ = ("deadline", "done", "left", "results")

    def __init__(self, texts: Sequence[str], deadline: float) -> None:
        self.results: dict[str, Vector | Exception | None] = dict.fromkeys(texts)
        self.left = len(self.results)
        self.deadline = deadline  # by which its texts must be admitted
        self.done: Future[None] = get_running_loop().create_future()

    def give(self, text: str, result: Vector | Exception) -> None:
        self.results[text] = result
        self.left -= 1
        if not self.left and not self.done.done():
            self.done.set_result(None)

    def vector(self, text: str) -> Vector:
        result = self.results[text]
        if isinstance(result, Exception):
            raise result.with_traceback(None)  # or it would grow with each caller that shares it
        assert result
        return result

    def vectors(self, texts: Sequence[str]) -> list[Vector]:
        """Each place has a list of its own, even if its text is a repeat."""
        places: list[Vector | None] = []
        errors: dict[int, Exception] = {}
        seen: set[str] = set()
        for place, text in enumerate(texts):
            result = self.results[text]
            if isinstance(result, Exception):
                errors[place], result = result, None
            places.append(result.copy() if result and text in seen else result)
            seen.add(text)
        if not errors:
            return [vector for vector in places if vector]
        place, first = next(iter(errors.items()))
        ours = isinstance(first, SluiceError)
        if len(errors) == len(texts) and not (ours or isinstance(first, TimeoutError)):
            raise first  # such as a bad argument, or a closed session
        raise EmbeddingFailed(
            f"{len(errors):,} of {len(texts):,} texts got no vector; `vectors` has the others. "
            f"The first is at index {place}: {first.args[0] if ours else f'{first!r}.'}",
            sent=any(getattr(error, "sent", True) for error in errors.values()) or any(places),
            vectors=places,
            errors=errors,
            **{name: getattr(first, name, None) for name in ("status", "request_id")},
            body=getattr(first, "body", ""),
        ) from first
