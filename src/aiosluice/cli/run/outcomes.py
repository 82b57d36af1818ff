"""Whether a reply is an answer, a refusal, or leaves it unknown if the call was billed."""

import re
from typing import Any

from aiohttp import ClientResponse

from ...providers._replies import may_have_run
from .lines import REFUSED, SAVED, UNKNOWN
from .replies import NOT_JSON, RawReply

_PAGE = re.compile(
    r"(?:\s|<\?xml[^>]*>|<!--.*?-->)*+<(?:!doctype\s+html|html|head|body|meta|script|form)[\s>]",
    re.IGNORECASE | re.DOTALL,
)
_JSON_START = re.compile(r'[\s\[]*+\{\s*(?:"|$)')
# Beside an error, these fields describe the error or the call, and are not an answer.
_DETAILS = re.compile(r"error.*|details?|meta(data)?|usage|extensions")
_LABELS = re.compile(
    r"(.*[_-])?id|.*Id|object|type|model|provider|created(_at)?|time(stamp)?|(status_?)?[cC]ode"
    r"|status|success|ok|message|msg|reason|title|param|path|jsonrpc|version|retry_after"
)
_REFUSAL = re.compile(
    r"rate.?limit|too.many|overloaded|quota|invalid.(request|arg|api)|unauth|authentication"
    r"|permission|forbidden|not.found",
    re.IGNORECASE,
)


def judge_reply(method: str, response: ClientResponse, reply: RawReply) -> tuple[int, str]:
    """Give a row's state and, where the status does not tell, why the reply is not an answer."""
    status, document = reply.status, reply.document
    is_json = document is not NOT_JSON
    # A 303 says that the call was carried out, and points to its result.
    see_other = any(hop.status == 303 for hop in response.history)
    if status >= 300:
        return UNKNOWN if see_other or may_have_run(status) else REFUSED, ""
    if not is_json and reply.text and ("html" in response.content_type or _PAGE.match(reply.text)):
        return REFUSED, "with a web page, such as a login page"
    if response.method != method and not (see_other and (is_json or not reply.is_text)):
        return UNKNOWN, "from the GET that a redirect led to"
    errors = document if isinstance(document, list) else [document]
    if errors and all(map(_is_only_error, errors)):
        return REFUSED if all(map(_is_refusal, errors)) else UNKNOWN, "with only an error"
    if document is None or not reply.text.strip():
        was_due = status == 200 and method in ("GET", "POST")
        return (UNKNOWN, "with no answer") if was_due else (SAVED, "")
    if not (is_json and reply.is_text) and _should_be_json(response.content_type, reply.text):
        return UNKNOWN, "with JSON that is cut off or damaged"
    return SAVED, ""


def _should_be_json(media_type: str, text: str) -> bool:
    if "json" in media_type:  # Types such as application/x-ndjson hold many documents.
        return media_type.endswith(("/json", "+json"))
    return bool(_JSON_START.match(text))


def _is_only_error(document: Any) -> bool:
    match document:
        case {"object": "response", "status": "failed"}:  # It also echoes the call's settings.
            return True
        case {"type": "error"} | {"object": "error"} | {"status": "error"}:
            pass
        case {"error": error} | {"errors": error} if error and not isinstance(error, float):
            pass
        case _:
            return False
    return not any(_is_answer(name, value) for name, value in document.items())


def _is_answer(name: str, value: Any) -> bool:
    if value in (None, "", [], {}) or _DETAILS.fullmatch(name):
        return False
    return isinstance(value, dict | list) or not _LABELS.fullmatch(name)


def _is_refusal(document: dict[str, Any]) -> bool:
    """The call was accepted with a 2xx, so only an error that names a refusal shows it unbilled."""
    error = document.get("error")
    fields = document | error if isinstance(error, dict) else document
    codes = [str(fields.get(name)) for name in ("code", "status", "type")]
    statuses = [int(code) for code in codes if re.fullmatch("[45][0-9][0-9]", code)]
    if document.get("usage") or any(map(may_have_run, statuses)):
        return False
    return bool(statuses or _REFUSAL.search(f"{codes} {error}"))
