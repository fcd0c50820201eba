"""A refusal as Anthropic's clients expect it."""

from flask import Response

from llm_server.errors import ServerError
from llm_server.generation import Json
from llm_server.routes.http.context import error_response

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_MAX_OBEYED_WAIT = 60  # Claude Code gives up at once if it is told to wait longer
_HOPELESS_WAIT = 900


def error_event(error: ServerError) -> Json:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    problem = {"type": kind, "message": str(error), "details": {"error_code": error.code}}
    return {"type": "error", "error": problem}


def anthropic_error(error: ServerError) -> Response:
    response = error_response(error, error_event(error))
    if error.retry_after is None:
        response.headers["x-should-retry"] = "false"
    elif _MAX_OBEYED_WAIT < error.retry_after < _HOPELESS_WAIT:
        response.headers["Retry-After"] = str(_MAX_OBEYED_WAIT)
    return response
