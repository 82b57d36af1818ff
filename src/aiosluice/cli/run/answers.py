"""The answer inside a model's reply, whichever vendor's shape the reply has."""

import json
import re
from typing import Any

_FENCE = re.compile(r"```[\w-]*\s*(.*)```", re.DOTALL)
_CUT = ("length", "max_tokens", "max_output_tokens", "MAX_TOKENS")
_FILTERED = ("content_filter", "refusal", "SAFETY", "PROHIBITED_CONTENT", "RECITATION")


def was_cut(body: Any) -> bool | None:
    """Whether the answer reached its ceiling. None if the reply does not tell."""
    reasons = _finish_reasons(body)
    return any(reason in _CUT for reason in reasons) if any(reasons) else None


def flaw_of(body: Any) -> str:
    """What is wrong with an answer that was paid for and saved, or ""."""
    if was_cut(body):
        return "cut short: the answer reached max_tokens"
    filtered = [reason for reason in _finish_reasons(body) if reason in _FILTERED]
    return f"filtered: the answer ended with {filtered[0]}" if filtered else ""


def _finish_reasons(body: Any) -> list[Any]:
    match body:
        case {"choices": [*items]} | {"candidates": [*items]}:
            return [_finish_reason(item) for item in items]
        case {"incomplete_details": {"reason": reason}} | {"stop_reason": reason}:
            return [reason]
        case {"status": "completed" as reason}:
            return [reason]
    return []


def _finish_reason(item: Any) -> Any:
    return item.get("finish_reason") or item.get("finishReason") if isinstance(item, dict) else None


def text_of(body: Any) -> str | None:
    """What the model wrote. None if the reply holds something else, or several answers."""
    match body:
        case {"choices": [{"message": {"tool_calls": [_, *_]}}]}:
            return None
        case {"choices": [{"message": {"content": str(text)}} | {"text": str(text)}]}:
            return text
        case (
            {"choices": [{"message": {"content": [*parts]}}]}
            | {"candidates": [{"content": {"parts": [*parts]}}]}
            | {"content": [*parts]}
            | {"outputs": [*parts]}
        ):
            return _joined(parts)
        case {"output": [*items]}:
            messages = [i for i in items if isinstance(i, dict) and i.get("type") == "message"]
            contents = [m["content"] for m in messages if isinstance(m.get("content"), list)]
            return _joined([part for content in contents for part in content])
    return None


def _joined(parts: list[Any]) -> str | None:
    texts = [
        part["text"]
        for part in parts
        if isinstance(part, dict) and isinstance(part.get("text"), str) and not part.get("thought")
    ]
    return "".join(texts) if texts else None


def with_text(body: dict[str, Any], text: str) -> dict[str, Any]:
    """A reply that `text_of` can read, as it would be if `text` were its whole answer."""
    message = {"role": "assistant", "content": text}
    if "choices" in body:
        return body | {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
    if "candidates" in body:
        content = {"role": "model", "parts": [{"text": text}]}
        return body | {"candidates": [{"content": content, "finishReason": "STOP"}]}
    if "content" in body:
        return body | {"content": [{"type": "text", "text": text}], "stop_reason": "end_turn"}
    if "outputs" in body:
        return body | {"outputs": [{"type": "text", "text": text}], "status": "completed"}
    item = message | {"type": "message", "content": [{"type": "output_text", "text": text}]}
    return body | {"output": [item], "status": "completed", "incomplete_details": None}


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def for_table(body: Any) -> tuple[str, dict[str, Any]]:
    """A reply's answer, and its fields if it is a JSON object."""
    if (text := text_of(body)) is not None:
        return text, _object_in(text)
    match body:
        case {"data": [{"embedding": value}]} | {"embedding": {"values": value}}:
            return as_text(value), {}
        case {"choices": value} | {"candidates": value}:
            return as_text(value), {}
    return "" if body is None else as_text(body), body if isinstance(body, dict) else {}


def _object_in(text: str) -> dict[str, Any]:
    """The JSON object that is the whole text, or that its one Markdown fence holds."""
    if "{" not in text:
        return {}
    fenced = None if text.lstrip().startswith("{") else _FENCE.search(text)
    try:
        value = json.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
