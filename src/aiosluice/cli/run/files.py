"""The files that a run writes, and writing them so that a stop at any moment does no harm."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .messages import CannotStart

TABLES = (".csv", ".tsv", ".xlsx")
WORKBOOKS = (".xlsx", ".xlsm")
OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
ELSEWHERE = "Choose another --output."


class Files:
    """Every name is the output's, with something added."""

    def __init__(self, output: Path) -> None:
        self.output = output.resolve()
        self.table = self.output if output.suffix.lower() in TABLES else None
        self.record = self._beside(".jsonl") if self.table else self.output
        self.journal = self._beside(".journal")
        self.earlier = self._beside(".earlier")  # answers to calls that the input no longer has
        self.record_draft = self._beside(".journal-copy")
        self.table_draft = self._beside(".partial")

    def _beside(self, suffix: str) -> Path:
        return self.output.with_name(self.output.name + suffix)

    def check(self, source: Path) -> None:
        suffix = self.output.suffix.lower()
        if suffix in WORKBOOKS + OTHER_WORKBOOKS and not (self.table or self.journal.exists()):
            raise CannotStart(
                f"{suffix} files cannot be written. Give an --output in .xlsx or .csv."
            )
        for path in filter(None, vars(self).values()):
            if path.exists() and source.exists() and path.samefile(source):
                raise CannotStart(f"{path} is the input, which is never overwritten.", ELSEWHERE)
            if path.exists() and not path.is_file():
                raise CannotStart(f"{path} is not a plain file.", ELSEWHERE)
        if not os.access(self.output.parent, os.W_OK):
            raise CannotStart(f"The folder {self.output.parent} is missing or read-only.")


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def append(file: BinaryIO, data: bytes) -> None:
    """Add all of the data to an unbuffered file, or none."""
    written = 0
    try:
        while written < len(data):
            written += file.write(data[written:])
    except OSError:  # Leave no stump for a shorter line to be joined to.
        file.truncate(os.fstat(file.fileno()).st_size - written)
        raise


@contextmanager
def created(path: Path, mode: str, like: Path) -> Iterator[BinaryIO]:
    """Open a file that is no more readable than another, and have it on disk at the end."""
    with path.open("ab" if mode == "a" else "wb") as file:
        if like.exists():
            shutil.copymode(like, path)
        yield file
        sync(file)
