"""Where each kind of endpoint keeps a prompt, its instructions and its settings."""

import re
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from yarl import URL

from ...providers._endpoints import with_field

Body = dict[str, Any]

# The presets whose chat and Responses calls take OpenAI's `metadata`. None stands for no preset.
_TAKE_METADATA = (None, "openai", "azure-openai", "openrouter")
_GEMINI_TOP_LEVEL = (
    *("contents", "tools", "toolConfig", "safetySettings", "systemInstruction"),
    *("generationConfig", "cachedContent", "labels"),
)


def chat_path(preset: str | None, model: str | None) -> str:
    """The path for a prompt, if the user gave none."""
    if preset == "gemini" and model:
        return f"/v1beta/models/{quote(model.removeprefix('models/'), safe='')}:generateContent"
    return "/openai/v1/chat/completions" if preset == "azure-openai" else "/v1/chat/completions"


class Shape:
    """An endpoint that takes one text as `input`, and no instructions. Bodies are never changed."""

    def asking(self, text: str) -> Body:
        """The fields that make `text` the prompt."""
        return {"input": text}

    def instructed(self, body: Body, text: str) -> Body:
        """The body with instructions, which come before any of its own."""
        raise ValueError("this path takes no instructions: leave out --system")

    def prompt_of(self, body: Body) -> str | None:
        """The last user turn, if it is plain text that a model answers."""
        return None

    def with_prompt(self, body: Body, text: str) -> Body:
        """The body with another text in place of `prompt_of`."""
        return body | self.asking(text)

    def with_setting(self, body: Body, name: str, value: Any) -> Body:
        return with_field(body, name, value)

    def takes_metadata(self, metadata: Any, preset: str | None) -> bool:
        return False


class _Chat(Shape):
    def __init__(self, is_openai: bool) -> None:
        self._is_openai = is_openai

    def asking(self, text: str) -> Body:
        return {"messages": [{"role": "user", "content": text}]}

    def instructed(self, body: Body, text: str) -> Body:
        match body.get("messages"):
            case [{"role": "system", "content": str(own)} as first, *rest]:
                return body | {"messages": [first | {"content": f"{text}\n\n{own}"}, *rest]}
            case [*messages]:
                return body | {"messages": [{"role": "system", "content": text}, *messages]}
        raise ValueError("--system needs a body with messages")

    def prompt_of(self, body: Body) -> str | None:
        match body.get("messages"):
            case [
                *_,
                {"role": "user", "content": str(text) | [{"type": "text", "text": str(text)}]},
            ]:
                return text
        return None

    def with_prompt(self, body: Body, text: str) -> Body:
        *earlier, last = body["messages"]
        return body | {"messages": [*earlier, last | {"content": text}]}

    def takes_metadata(self, metadata: Any, preset: str | None) -> bool:
        return self._is_openai and _is_openai_metadata(metadata, preset)


class _Messages(_Chat):
    """Anthropic's."""

    def instructed(self, body: Body, text: str) -> Body:
        if isinstance(blocks := body.get("system"), list):
            return body | {"system": [{"type": "text", "text": text}, *blocks]}
        return _prefixed(body, "system", text)

    def takes_metadata(self, metadata: Any, preset: str | None) -> bool:
        return isinstance(metadata, dict) and metadata.keys() == {"user_id"}


class _Responses(Shape):
    def instructed(self, body: Body, text: str) -> Body:
        return _prefixed(body, "instructions", text)

    def prompt_of(self, body: Body) -> str | None:
        return text if isinstance(text := body.get("input"), str) else None

    def takes_metadata(self, metadata: Any, preset: str | None) -> bool:
        return _is_openai_metadata(metadata, preset)


class _Interactions(Shape):
    """Gemini's newer API."""

    prompt_of = _Responses.prompt_of

    def instructed(self, body: Body, text: str) -> Body:
        return _prefixed(body, "system_instruction", text)

    def with_setting(self, body: Body, name: str, value: Any) -> Body:
        is_sampling = name in ("temperature", "top_p", "seed", "stop_sequences", "thinking_level")
        return with_field(body, f"generation_config.{name}" if is_sampling else name, value)


class _GenerateContent(Shape):
    def asking(self, text: str) -> Body:
        return {"contents": [{"role": "user", "parts": [{"text": text}]}]}

    def instructed(self, body: Body, text: str) -> Body:
        name = "system_instruction" if "system_instruction" in body else "systemInstruction"
        match body.get(name):
            case {"parts": [*own]}:
                return body | {name: {"parts": [{"text": text}, *own]}}
            case None:
                return body | {name: {"parts": [{"text": text}]}}
        raise ValueError(f"--system cannot be added to a {name} with no list of parts")

    def prompt_of(self, body: Body) -> str | None:
        match body.get("contents"):
            case [*_, {"parts": [{"text": str(text)}]} as last] if last.get("role") != "model":
                return text
        return None

    def with_prompt(self, body: Body, text: str) -> Body:
        return body | {"contents": [*body["contents"][:-1], *self.asking(text)["contents"]]}

    def with_setting(self, body: Body, name: str, value: Any) -> Body:
        first, dot, rest = name.partition(".")
        first = re.sub("_([a-z])", lambda found: found[1].upper(), first)
        if first not in _GEMINI_TOP_LEVEL:
            first = f"generationConfig.{first}"
        return with_field(body, first + dot + rest, value)


class _EmbedContent(Shape):
    def asking(self, text: str) -> Body:
        return {"content": {"parts": [{"text": text}]}}


class _OtherAction(Shape):
    def __init__(self, action: str) -> None:
        self._action = action

    def asking(self, text: str) -> Body:
        raise ValueError(
            f"A table's rows cannot be sent to :{self._action}. Use :generateContent or "
            ":embedContent, or write the bodies as JSON Lines."
        )


_BY_ACTION = {"generateContent": _GenerateContent(), "embedContent": _EmbedContent()}
_BY_NAME = {
    "embeddings": Shape(),
    "moderations": Shape(),
    "responses": _Responses(),
    "interactions": _Interactions(),
    "messages": _Messages(is_openai=False),
}


@lru_cache(64)
def shape_of(path: str) -> Shape:
    url = URL(path)
    action = url.name.partition(":")[2] if url.parent.name in ("models", "tunedModels") else ""
    if action:
        return _BY_ACTION.get(action) or _OtherAction(action)
    return _BY_NAME.get(url.name) or _Chat(is_openai=url.path.endswith("/chat/completions"))


def _prefixed(body: Body, name: str, text: str) -> Body:
    return body | {name: f"{text}\n\n{body[name]}" if body.get(name) else text}


def _is_openai_metadata(metadata: Any, preset: str | None) -> bool:
    """Anything but an object of strings would have the call refused."""
    is_valid = isinstance(metadata, dict) and all(isinstance(v, str) for v in metadata.values())
    return is_valid and preset in _TAKE_METADATA
