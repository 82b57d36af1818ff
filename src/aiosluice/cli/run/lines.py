"""The stored format of the record: one line of JSON for each row, in OpenAI's batch format.

    {"id": ID, "custom_id": TEXT, "metadata": JSON, "response": RESPONSE, "error": ERROR}

ID is `aiosluice-v2-DIGEST-MAX_TOKENS-RUN-ROW`. The digest and the ceiling stand for the call, and
the run and the row's number in that run make the id unique. Lines of version 1 stay as they are.
Their id is `aiosluice-v1-RUN-ROW`, and the journal tells their calls.

`metadata` is there if the row has any. RESPONSE is null, or as `RawReply.to_json` gives it. ERROR
is null, or has `code`, `message` and, for a job that can still be asked about, `job_id`.
"""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..._core import jsontext
from .messages import CannotStart
from .recipe import RowCall

VERSION = 2  # of the lines and of the journal
START = b'{"id": "aiosluice-v'
TODO, SAVED, REFUSED, UNKNOWN, RUNNING = STATES = range(5)
CODES = {REFUSED: "refused", UNKNOWN: "outcome_unknown", RUNNING: "job_running"}
_STATES = {None: SAVED} | {code: state for state, code in CODES.items()}
_VERSION = re.compile(r"aiosluice-v(\d+)-")
_ID = re.compile(r"aiosluice-v(?:1|2-([0-9a-f]{32})-(\d{1,15}))-(\w+)-(\d{1,9})")
_RESPONSE = b', "response": '  # Metadata is written without spaces, so it cannot hold this.


class RecordLine(NamedTuple):
    id: str
    digest: str | None  # None in version 1
    max_tokens: int
    run: str
    row: int
    custom_id: str
    metadata: Any
    state: int
    body: Any
    error: dict[str, Any]


def line_id(call: RowCall, run: str) -> str:
    return f"aiosluice-v{VERSION}-{call.digest}-{call.max_tokens}-{run}-{call.row}"


def error_of(state: int, message: str, job_id: str | None = None) -> dict[str, str] | None:
    if state == SAVED:
        return None
    return {"code": CODES[state], "message": message} | ({"job_id": job_id} if job_id else {})


def write(
    id: str, custom_id: str, metadata: str | None, response: str, error: dict[str, str] | None
) -> bytes:
    tail = f'{response}, "error": {json.dumps(error) if error else "null"}}}\n'
    return _head(id, custom_id, metadata) + _RESPONSE + tail.encode()


def relabel(data: bytes, id: str, custom_id: str, metadata: str | None) -> bytes:
    """The line with another head, and the very bytes of its response."""
    if _RESPONSE not in data:  # It has been through another tool.
        record = json.loads(data)
        return write(id, custom_id, metadata, json.dumps(record["response"]), record["error"])
    return _head(id, custom_id, metadata) + data[data.index(_RESPONSE) :]


def without_error(data: bytes) -> bytes:
    return data.rpartition(b', "error": ')[0] + b', "error": null}\n'


def _head(id: str, custom_id: str, metadata: str | None) -> bytes:
    tag = "" if metadata is None else f', "metadata": {metadata}'
    return f'{{"id": "{id}", "custom_id": {json.dumps(custom_id)}{tag}'.encode()


def parse(data: bytes, path: Path) -> RecordLine | None:
    """None if this is not a whole line of ours."""
    try:
        record = jsontext.load(data.decode())
        if not (parts := _ID.fullmatch(record["id"])):
            check_version(path, int(_VERSION.findall(record["id"])[0]))
            return None
        digest, max_tokens, run, row = parts.groups()
        error, response = record["error"] or {}, record["response"]
        return RecordLine(
            id=record["id"],
            digest=digest,
            max_tokens=int(max_tokens or 0),
            run=run,
            row=int(row),
            custom_id=str(record["custom_id"]),
            metadata=record.get("metadata"),
            state=_STATES[error["code"] if error else None],
            body=response and response["body"],
            error=error,
        )
    except (ValueError, LookupError, TypeError):
        return None


def check_version(path: Path, version: int) -> None:
    if not 1 <= version <= VERSION:
        raise CannotStart(
            f"{path} is in format version {version}; this release reads up to {VERSION}."
        )
