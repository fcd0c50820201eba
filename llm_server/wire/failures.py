"""Tells an engine's faults from the request's, whichever way the engine words them."""

import re

from llm_server.errors import BackendError, ContextTooLong, InvalidRequest
from llm_server.generation import Feature
from llm_server.secrecy import REDACTED

_MAX_REASON = 1000
_URL = re.compile(r"\b(?:https?|wss?)://[^\s'\"]+|\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?\b")
_TOO_LONG = re.compile(
    r"maximum context length|exceeds the available context|model takes at most"
    r"|longer than the maximum model length|max_tokens must be at least 1, got (0|-)"
)
_NO_TEMPLATE = re.compile(
    r"must provide a chat template|chat_template is not set|(no|not (have|define) a) chat template",
    re.IGNORECASE,
)


class Unreachable(BackendError):
    """No connection could be made, so no request can have been the cause."""


class Unanswered(BackendError):
    def __init__(self) -> None:
        super().__init__("closed the connection without answering")


class EngineRefusal(InvalidRequest):
    pass


class LacksFeature(EngineRefusal):
    """Another engine of the same model may have it."""

    def __init__(self, message: str, feature: Feature) -> None:
        super().__init__(message)
        self.feature = feature


class NoChatTemplate(EngineRefusal):
    def __init__(self) -> None:
        super().__init__("This model has no chat template.")


def failure(status: int, body: object, secrets: tuple[str, ...]) -> Exception:
    """The error that an engine's refusal, or an error event in its stream, stands for."""
    said = reason = _reason(body)[: 10 * _MAX_REASON]
    for secret in secrets:
        reason = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", REDACTED, reason)
    reason = _URL.sub(REDACTED, reason)[:_MAX_REASON]
    if status in (401, 403):
        return BackendError("refused this server's api_key", reason, status)
    if status not in (400, 413, 422):
        return BackendError(f"answered with status {status}", reason, status)
    if _TOO_LONG.search(said):
        return ContextTooLong(reason)
    if _NO_TEMPLATE.search(said):
        return NoChatTemplate()
    return EngineRefusal(f"The engine refused the request: {reason}")


def _reason(body: object) -> str:
    while isinstance(body, dict):
        inner = body.get("error") or body.get("message") or body.get("detail")
        if inner is None:
            break
        body = inner
    return str(body)
