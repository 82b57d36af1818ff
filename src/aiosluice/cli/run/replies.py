"""A server's reply, and how it is written into a line of the output with no byte lost."""

import json
import re
from base64 import b64encode
from functools import cached_property
from typing import Any, Self

from ..._core import jsontext
from .redaction import JSON_STRING, Redactor

NOT_JSON = object()
BOM = "\ufeff"

_STRING_OR_NON_FINITE = re.compile(f"({JSON_STRING})|NaN|-?Infinity")
_LINE_BREAK = re.compile(r"[\r\n][\r\n\t ]*")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


class RawReply:
    """`text` is `data` decoded, with U+FFFD in place of any bytes that did not decode."""

    def __init__(self, status: int, request_id: object, data: bytes, text: str) -> None:
        self.status, self.request_id, self._data = status, request_id, data
        self.rows = 1  # that shared the call
        self.is_text = "\ufffd" not in text or _utf8(text) == data
        self.text = text.removeprefix(BOM)

    @cached_property
    def document(self) -> Any:
        try:
            return jsontext.load(self.text)
        except (ValueError, RecursionError):
            return NOT_JSON

    @classmethod
    def of(cls, document: Any, status: int = 200) -> Self:
        """A reply for a document whose bytes we do not have."""
        text = json.dumps(document)
        return cls(status, None, text.encode(), text)

    def share(self, document: Any, text: str, rows: int) -> "RawReply":
        """One row's part of a reply to several, parsed and as JSON."""
        part = RawReply(self.status, self.request_id, text.encode(), text)
        part.document, part.rows = document, rows
        return part

    def to_json(self, redactor: Redactor) -> str:
        """Give the `response` of a line. It has `body_base64` unless `body` is the very bytes."""
        body, data = self._body(redactor)
        request_id = redactor.text(str(self.request_id)) if self.request_id else None
        fields = f'"status_code": {self.status}, "request_id": {json.dumps(request_id)}'
        if self.rows > 1:
            fields += f', "rows_in_call": {self.rows}'
        if body.encode() != data:
            fields += f', "body_base64": "{b64encode(data).decode()}"'
        return f'{{{fields}, "body": {body}}}'

    def _body(self, redactor: Redactor) -> tuple[str, bytes]:
        """Give the body as JSON and as bytes, both without the key."""
        if not self.is_text:
            return "null", redactor.binary(self._data)
        if self.document is NOT_JSON:
            text = redactor.text(self.text)
            body = json.dumps(text)
        else:
            text = redactor.json(self.text)
            body = _on_one_line(text)
        return body, self._data if text == self.text else _utf8(text)


def _on_one_line(text: str) -> str:
    """Make strict JSON in ASCII. The text is edited, as parsing and dumping changes numbers."""
    if "NaN" in text or "Infinity" in text:
        text = _STRING_OR_NON_FINITE.sub(lambda found: found[1] or "null", text)
    if "\n" in text or "\r" in text:
        text = _LINE_BREAK.sub("", text)
    if not text.isascii():
        text = _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text)
    return text


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
