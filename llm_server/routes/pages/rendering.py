"""Turns a template into a response that may run nothing but our own script."""

import math

from flask import Response, render_template, request

from llm_server.errors import ServerError
from llm_server.routes.http.context import services
from llm_server.routes.http.origin import public_origin

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = (
    ("Content-Security-Policy", _POLICY),
    ("Cache-Control", "no-store"),
    ("Referrer-Policy", "no-referrer"),
    ("X-Content-Type-Options", "nosniff"),
)


def page(template: str, error: ServerError | None = None, /, **values: object) -> Response:
    """With an `error`, the page shows it and has its status."""
    title, root = services().settings.title, public_origin().root
    html = render_template(template, title=title, root=root, error=error, **values)
    response = Response(html, error.status if error else 200, _HEADERS)
    if error and error.retry_after is not None:
        response.headers["Retry-After"] = str(max(math.ceil(error.retry_after), 1))
    return response


def error_page(error: ServerError) -> Response:
    return page("error.html", error, in_admin=request.path.startswith("/admin"))


def wants_page() -> bool:
    """Tells whether a person opened this URL in a browser. Java's clients ask for HTML too."""
    accepted = request.headers.get("Accept", "")
    return request.method == "GET" and accepted.startswith("text/html,application/xhtml")
