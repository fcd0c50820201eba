"""The public status page. Its parts have routes too, from which the page refreshes them."""

import contextlib

from flask import Blueprint, Response, request

from llm_server.accounts.access import needs_key
from llm_server.accounts.caller import ANONYMOUS, NO_TIER
from llm_server.database.browsing import last_day
from llm_server.database.connection import DatabaseError
from llm_server.generation import Json
from llm_server.routes.http.callers import addresses
from llm_server.routes.http.context import dialects, services
from llm_server.routes.http.origin import members_url
from llm_server.routes.pages.connections import connections
from llm_server.routes.pages.rendering import page
from llm_server.util.deadlines import give_up_after

blueprint = Blueprint("status", __name__)

_CHART_SECONDS = 1


@blueprint.get("/")
def status() -> Response:
    return page("status.html", load=_load(), **_changing(), **how_to_connect())


@blueprint.get("/parts/figures")
def figures() -> Response:
    return page("changes.html", **_changing())


def how_to_connect() -> Json:
    settings = services().settings
    return {
        "base": members_url(),
        "is_guessed": not settings.public_url,
        "connections": connections(dialects(), settings),
    }


def what_is_logged() -> Json:
    settings = services().settings
    return {
        "logs_text": settings.log_prompts,
        "kept_days": settings.log_retention_days,
        "has_lenders": any(key.state == "active" for key in services().access.lender_keys),
        "lent_tiers": [name for name, tier in settings.tiers.items() if tier.lent],
        "has_overflow": any(it.overflow_after is not None for it in settings.cluster),
    }


def _changing() -> Json:
    settings = services().settings
    return what_is_logged() | {
        "stats": services().stats.figures(),
        "notice": settings.notice,
        "needs_key": needs_key(addresses().caller(request.environ, settings), settings),
        "streaming": settings.enable_streaming,
        "keyless_models": settings.tiers.get(ANONYMOUS, NO_TIER).models,
    }


@blueprint.get("/parts/load")
def load() -> Response:
    return page("load.html", load=_load())


def _load() -> dict[int, int]:
    """Empty while the database is away or slow: that is when people look at this page."""
    with give_up_after(_CHART_SECONDS), contextlib.suppress(DatabaseError):
        return services().database.run(last_day)
    return {}
