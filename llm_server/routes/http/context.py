"""What every view needs: the services, and JSON responses."""

import math
from collections.abc import Sequence
from wsgiref.types import WSGIEnvironment

import orjson
from flask import Response, current_app
from werkzeug.datastructures import Headers

from llm_server.errors import ServerError
from llm_server.generation import Json
from llm_server.routes.description import Dialect
from llm_server.services import Services


class _Answer(Response):
    def get_wsgi_headers(self, environ: WSGIEnvironment) -> Headers:
        """There is no Location to mend, so they need not be copied."""
        return self.headers


def services() -> Services:
    found: Services = current_app.extensions["llm_server"]
    return found


def dialects() -> Sequence[Dialect]:
    found: Sequence[Dialect] = current_app.extensions["llm_server.dialects"]
    return found


def json_response(body: object, status: int = 200) -> Response:
    return _Answer(orjson.dumps(body), status, content_type="application/json")


def error_body(error: ServerError) -> Json:
    """`error` is what OpenAI's clients show, and `detail` what Kobold's do."""
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_exceeded"}
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = kinds.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.field, "code": error.code},
        "detail": {"msg": str(error), "type": error.code},
    }


def error_response(error: ServerError, body: Json | None = None) -> Response:
    response = json_response(body or error_body(error), error.status)
    if error.retry_after is not None:
        response.headers["Retry-After"] = str(max(math.ceil(error.retry_after), 1))
    return response


def with_retry_advice(response: Response, error: ServerError) -> Response:
    """The SDKs of OpenAI and Anthropic, and the agents built on them, retry by themselves."""
    if not error.is_worth_retrying:
        response.headers.remove("Retry-After")
        response.headers["x-should-retry"] = "false"
        # opencode retries every 429 five times whatever it is told, and only then shows the reason.
        response.headers["retry-after-ms"] = "100"
    return response
