"""How a form is answered: with a redirect, a question, or what was wrong with it."""

from collections.abc import Mapping

from flask import Response, g

from llm_server.errors import InvalidRequest, NeedsConfirming
from llm_server.routes.pages.rendering import page, redirect


def go_to(path: str, news: str = "") -> Response:
    return redirect(f"/admin{path}", news)


def is_confirmed() -> bool:
    return "confirm" in g.form


def ask(question: str, deed: str, back: str) -> Response:
    return page("question.html", NeedsConfirming(question), deed=deed, back=f"/admin{back}")


def reworded(error: InvalidRequest, labels: Mapping[str, str]) -> InvalidRequest:
    label = labels.get(error.field or "")
    message = str(error).replace(f"field {error.field} ", f"field “{label}” ")
    return InvalidRequest(message) if label else error
