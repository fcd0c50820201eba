"""A refusal as OpenAI's clients expect it."""

import re
from http.client import responses

from flask import Response

from llm_server.errors import ServerError, TooManyRequests
from llm_server.routes.http.context import error_body, error_response

_UNFIT_FOR_STATUS_LINE = re.compile(r"[^ -~]")


def openai_error(error: ServerError) -> Response:
    response = error_response(error, {"error": error_body(error)["error"]})
    # SillyTavern's blocking chat shows nothing but the status line.
    message = _UNFIT_FOR_STATUS_LINE.sub("?", str(error)[:200])
    response.status = f"{error.status} {responses.get(error.status, 'Error')}: {message}"
    if isinstance(error, TooManyRequests):
        response.headers["x-ratelimit-limit-requests"] = str(error.limit)
        response.headers["x-ratelimit-remaining-requests"] = "0"
        response.headers["x-ratelimit-reset-requests"] = f"{response.headers['Retry-After']}s"
    if error.retry_after is None:
        response.headers["x-should-retry"] = "false"
    return response
