"""The public status page. Its parts have routes too, from which the page refreshes them."""

import contextlib

from flask import Blueprint, Response

from llm_server.database.browsing import last_day
from llm_server.database.connection import DatabaseError
from llm_server.deadlines import give_up_after
from llm_server.routes.http.context import dialects, services
from llm_server.routes.http.origin import public_origin
from llm_server.routes.pages.connections import connections
from llm_server.routes.pages.rendering import page

blueprint = Blueprint("status", __name__)

_CHART_SECONDS = 1


@blueprint.get("/")
def status() -> Response:
    settings = services().settings
    return page(
        "status.html",
        stats=services().stats.snapshot(),
        load=_load(),
        base=public_origin().url,
        connections=connections(dialects(), settings),
        notice=settings.notice,
        auth_required=settings.auth_required,
        streaming=settings.enable_streaming,
    )


@blueprint.get("/parts/figures")
def figures() -> Response:
    return page("figures.html", stats=services().stats.snapshot())


@blueprint.get("/parts/load")
def load() -> Response:
    return page("load.html", load=_load())


def _load() -> dict[int, int]:
    """Empty while the database is away or slow: that is when people look at this page."""
    with give_up_after(_CHART_SECONDS), contextlib.suppress(DatabaseError):
        return services().database.run(last_day)
    return {}
