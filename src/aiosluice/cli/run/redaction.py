"""Keeping the API key out of what a run writes, since servers echo keys in their errors."""

import json
import re

JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
NOTHING = r"\A(?!)"  # This pattern fails at once, without scanning the text.


class Redactor:
    """Finds the key as it is, JSON-escaped, percent-encoded, or in UTF-16 or UTF-32."""

    def __init__(self, key: str) -> None:
        # A placeholder such as "x" or "123" would match honest text.
        is_secret = len(key) >= 8 and not key.isdigit()
        pattern = r"\x00{0,3}".join(map(_spellings, key)) if is_secret else NOTHING
        self._in_text, self._in_bytes = re.compile(pattern), re.compile(pattern.encode())

    def text(self, text: str) -> str:
        return self._in_text.sub("[API key]", text)

    def json(self, text: str) -> str:
        """Change only the strings of a JSON text, each as a whole, so that it stays JSON."""
        return re.sub(JSON_STRING, self._string, text) if self._in_text.search(text) else text

    def binary(self, data: bytes) -> bytes:
        """Keep the length, because binary formats hold offsets."""
        return self._in_bytes.sub(lambda key: b"*" * len(key[0]), data)

    def _string(self, string: re.Match[str]) -> str:
        value = json.loads(string[0])
        hidden = self.text(value)
        return string[0] if hidden == value else json.dumps(hidden)


def _spellings(char: str) -> str:
    plain, code = re.escape(char), f"(?i:{ord(char):02x})"
    escaped = rf"|\\{plain}" if char in '"\\/' else ""
    return rf"(?:{plain}|%{code}|\\u00{code}{escaped})"
