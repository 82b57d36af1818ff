"""Where a CSV row's prompt is sent, and in what shape."""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from yarl import URL

from .messages import Refusal

_TAKE_INPUT = ("embeddings", "responses", "moderations", "interactions")


def chat_path(preset: str | None, model: str | None) -> str:
    """The path for a prompt, if the user gave none."""
    if preset == "gemini" and model:
        return f"/v1beta/models/{quote(model.removeprefix('models/'), safe='')}:generateContent"
    return "/openai/v1/chat/completions" if preset == "azure-openai" else "/v1/chat/completions"


def body_maker(path: str) -> Callable[[str], dict[str, Any]]:
    """Give the function from a prompt to the body that this path takes."""
    url = URL(path)
    action = url.name.partition(":")[2] if url.parent.name in ("models", "tunedModels") else ""
    if action == "generateContent":
        return lambda text: {"contents": [{"role": "user", "parts": [{"text": text}]}]}
    if action == "embedContent":
        return lambda text: {"content": {"parts": [{"text": text}]}}
    if action:
        raise Refusal(
            f"CSV rows cannot be sent to :{action}. Use :generateContent or :embedContent, "
            "or write the bodies as JSON Lines."
        )
    if url.name in _TAKE_INPUT:
        return lambda text: {"input": text}
    return lambda text: {"messages": [{"role": "user", "content": text}]}
