"""How a form is answered: with a redirect, a question, or what was wrong with it."""

from collections.abc import Mapping
from urllib.parse import quote, unquote

from flask import Response, after_this_request, g, request

from llm_server.errors import InvalidRequest, NeedsConfirming
from llm_server.routes.http.origin import public_origin
from llm_server.routes.pages.rendering import page
from llm_server.routes.pages.session import with_cookie

_NEWS_COOKIE = "llm_server_news"
_MAX_NEWS = 300


def go_to(path: str, news: str = "") -> Response:
    """The page at `path` shows the `news`, once."""
    response = Response(status=303, headers={"Location": f"{public_origin().root}/admin{path}"})
    return _with_news(response, news) if news else response


def take_news() -> str:
    if news := request.cookies.get(_NEWS_COOKIE, ""):
        after_this_request(lambda response: _with_news(response, ""))
    return unquote(news)


def _with_news(response: Response, news: str) -> Response:
    return with_cookie(response, _NEWS_COOKIE, quote(news[:_MAX_NEWS]), 60 if news else 0)


def is_confirmed() -> bool:
    return "confirm" in g.form


def ask(question: str, deed: str, back: str) -> Response:
    path = quote(request.path.removeprefix("/admin"))
    return page("admin/question.html", NeedsConfirming(question), deed=deed, path=path, back=back)


def reworded(error: InvalidRequest, labels: Mapping[str, str]) -> InvalidRequest:
    label = labels.get(error.field or "")
    message = str(error).replace(f"field {error.field} ", f"field “{label}” ")
    return InvalidRequest(message) if label else error
