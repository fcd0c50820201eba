"""Turns a template into a response that may run nothing but our own script."""

import math
from urllib.parse import quote, unquote

from flask import Response, after_this_request, render_template, request

from llm_server.errors import ServerError
from llm_server.routes.http.context import services
from llm_server.routes.http.origin import is_secure, public_origin

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_PROVIDERS = {"discord": "Discord", "oidc": "your community account"}
_NEWS_COOKIE = "llm_server_news"
_MAX_NEWS = 300
_HEADERS = (
    ("Content-Security-Policy", _POLICY),
    ("Cache-Control", "no-store"),
    ("Referrer-Policy", "no-referrer"),
    ("X-Content-Type-Options", "nosniff"),
)


def page(template: str, error: ServerError | None = None, /, **values: object) -> Response:
    """With an `error`, the page shows it and has its status."""
    settings, root = services().settings, public_origin().root
    provider = settings.sign_in and _PROVIDERS[settings.sign_in.provider]
    html = render_template(
        template, title=settings.title, root=root, provider=provider, error=error, **values
    )
    response = Response(html, error.status if error else 200, _HEADERS)
    if error and error.retry_after is not None:
        response.headers["Retry-After"] = str(max(math.ceil(error.retry_after), 1))
    return response


def redirect(path: str, news: str = "") -> Response:
    """The page at `path` shows the `news`, once."""
    response = Response(status=303, headers={"Location": f"{public_origin().root}{path}"})
    return _with_news(response, news, path) if news else response


def take_news() -> str:
    if news := request.cookies.get(_NEWS_COOKIE, ""):
        after_this_request(lambda response: _with_news(response, "", request.path))
    return unquote(news)


def _with_news(response: Response, news: str, path: str) -> Response:
    area = "/admin" if path.startswith("/admin") else "/me"
    return with_cookie(response, _NEWS_COOKIE, quote(news[:_MAX_NEWS]), 60 if news else 0, area)


def with_cookie(response: Response, name: str, value: str, seconds: int, path: str) -> Response:
    # A member arrives from the provider's site, and a strict cookie would not come along.
    same_site = "Strict" if path == "/admin" else "Lax"
    path = public_origin().root + path
    response.set_cookie(
        name, value, seconds, path=path, secure=is_secure(), httponly=True, samesite=same_site
    )
    return response


def error_page(error: ServerError) -> Response:
    return page("error.html", error, in_admin=request.path.startswith("/admin"))


def wants_page() -> bool:
    """Tells whether a person opened this URL in a browser. Java's clients ask for HTML too."""
    accepted = request.headers.get("Accept", "")
    return request.method == "GET" and accepted.startswith("text/html,application/xhtml")
