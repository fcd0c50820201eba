"""Tells an engine's faults from the request's, whichever way the engine words them."""

import contextlib
import re
from collections.abc import Iterator

from llm_server.errors import MALFORMED, BackendError, ContextTooLong, InvalidRequest
from llm_server.util.deadlines import give_up_after
from llm_server.util.redaction import REDACTED

_MAX_REASON = 1000
_URL = re.compile(r"\b(?:https?|wss?)://[^\s'\"]+|\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?\b")
# Any engine may stand behind mode `openai`, so these hold the words of all.
_TOO_LONG = re.compile(
    r"maximum context length|exceeds the available context|model takes at most"
    r"|longer than the maximum model length|max_tokens must be at least 1, got (0|-)"
    r"|longer than the model's context length|context_length_exceeded|prompt is too long"
    r"|exceeds the (maximum allowed length|context (length|window))"
    r"|prompt is longer than the context|greater than max_seq_len"
    r"|too large to process|larger than the max context size"
    r"|input token count \(\d+\) exceeds|maximum prompt length|context length of only"
    r"|`inputs` (tokens \+ `max_new_tokens` must be|must have less than)",
    re.IGNORECASE,
)
_REPLY_TOO_LONG = re.compile(
    r"max_(completion_)?tokens\W*(=\d+ cannot be greater|is too large|must be less than)"
    r"|Requested token count exceeds"
)
_REQUESTS_FAULT = re.compile("invalid_request_error|BadRequest(Error)?|validation_error|bad_input")
_NO_TEMPLATE = re.compile(
    r"must provide a chat template|chat_template is not set|(no|not (have|define) a) chat template",
    re.IGNORECASE,
)


class ConnectError(BackendError):
    """No connection could be made, so no request can have been the cause."""


class ReadTimeout(BackendError):
    """The engine has taken too long to answer, or to send its next token."""


class SharedContextFull(BackendError):
    """The engine's slots share one context, which the running replies have outgrown together."""


class RemoteDisconnected(BackendError):
    def __init__(self) -> None:
        super().__init__("closed the connection without answering")


class EngineRefusal(InvalidRequest):
    pass


class ReplyTooLong(ContextTooLong):
    """The prompt may fit, but not with as long a reply as was asked for."""


class NoChatTemplate(EngineRefusal):
    def __init__(self) -> None:
        super().__init__("This model has no chat template.")


@contextlib.contextmanager
def read_timeout(seconds: float) -> Iterator[None]:
    """Turns an engine's slowness, or an answer of the wrong shape, into a BackendError."""
    try:
        with give_up_after(seconds):
            yield
            return
    except MALFORMED:
        raise BackendError("sent an answer of the wrong shape") from None
    raise ReadTimeout(f"did not answer within {seconds:g} s")


def failure(status: int, body: object, secrets: tuple[str, ...]) -> Exception:
    said = reason = _reason(body)[: 10 * _MAX_REASON]
    if isinstance(param := _field(body, "param"), str) and param not in said:
        reason = f"{said} ({param[:64]})" if param else said
    for secret in secrets:
        reason = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", REDACTED, reason)
    reason = _URL.sub(REDACTED, reason)[:_MAX_REASON]
    if status in (401, 403):
        return BackendError("refused this server's api_key", reason, status)
    if status in (400, 413, 422, 500):
        if _REPLY_TOO_LONG.search(said):
            return ReplyTooLong(reason)
        if _TOO_LONG.search(f"{said} {_field(body, 'code')}"):
            return ContextTooLong(reason)
    is_requests_fault = status == 500 and _REQUESTS_FAULT.fullmatch(str(_field(body, "type")))
    if status not in (400, 413, 422) and not is_requests_fault:
        return BackendError(f"answered with status {status}", reason, status)
    if _NO_TEMPLATE.search(said):
        return NoChatTemplate()
    return EngineRefusal(f"The engine refused the request: {reason}")


def status_in(event: object) -> int:
    """Returns the status of an error inside a stream, where it may be a number, text or absent."""
    stated = (str(_field(event, name)) for name in ("code", "status", "status_code"))
    return next((int(code) for code in stated if re.fullmatch(r"[45]\d\d", code, re.ASCII)), 500)


def _field(body: object, name: str) -> object:
    while isinstance(body, dict) and isinstance(
        inner := body.get("error", body.get("detail")), dict
    ):
        body = inner
    return body.get(name) if isinstance(body, dict) else None


def _reason(body: object) -> str:
    if isinstance(body, list) and len(body) == 1:
        body = body[0]
    while isinstance(body, dict):
        inner = body.get("error") or body.get("message") or body.get("detail") or body.get("msg")
        if inner is None:
            break
        body = inner
    return str(body)
