"""The public status page. Its parts have routes too, from which the page refreshes them."""

import contextlib
from collections.abc import Sequence

from flask import Blueprint, Response, request

from llm_server.accounts.access import needs_key, who_may_use
from llm_server.accounts.caller import ANONYMOUS, NO_TIER, Caller
from llm_server.config.schema import Settings
from llm_server.database.browsing import last_day
from llm_server.database.connection import DatabaseError
from llm_server.generation import Json
from llm_server.routes.description import Connection, Dialect
from llm_server.routes.http.callers import addresses, optional_caller
from llm_server.routes.http.context import dialects, services
from llm_server.routes.http.models import allowed_models
from llm_server.routes.http.origin import members_url
from llm_server.routes.pages.client_configs import client_configs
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


def connections(dialects: Sequence[Dialect], settings: Settings) -> list[Connection]:
    every = (connection for dialect in dialects for connection in dialect.connections)
    return [url for url in every if settings.enable_streaming or not url.is_websocket]


def banner(dialects: Sequence[Dialect], settings: Settings) -> str:
    base = settings.public_url or settings.local_url
    rows = [(f"{base}/", "Status page")]
    rows += [
        (target.url(base), f"{target.client}: {target.where}")
        for target in connections(dialects, settings)
    ]
    width = max(len(url) for url, _ in rows)
    lines = "".join(f"  {url:{width}}  {label}\n" for url, label in rows)
    head = "llm-server is listening. Paste these into your client:"
    return f"\n{head}\n\n{lines}\n{who_may_use(settings)}\n"


def how_to_connect(caller: Caller | None = None) -> Json:
    """With a `caller`, the configs keep to their models and limits."""
    settings = services().settings
    listed = connections(dialects(), settings)
    urls = {"base": members_url(), "is_guessed": not settings.public_url, "connections": listed}
    return urls | _agent_configs(caller or Caller("", ""))


def _agent_configs(caller: Caller) -> Json:
    cluster, settings = services().cluster, services().settings
    models = {
        model.name: model for model in allowed_models(caller, cluster) if model.kind == "chat"
    }
    wanted = (request.args.get("model"), cluster.defaults.get("chat"), *models)
    if not (name := next((name for name in wanted if name in models), None)):
        return {"agent_model": None}
    context = caller.within_context(models[name].context_size)
    configs = client_configs(
        members_url(), name, context, caller.within_length(settings.max_new_tokens)
    )
    return {
        "agent_model": name,
        "agent_models": list(models),
        "agent_context": context,
        "configs": configs,
    }


def what_is_logged() -> Json:
    settings = services().settings
    lenders = [key for key in services().access.lender_keys if key.state == "active"]
    return {
        "logs_text": settings.log_prompts,
        "kept_days": settings.log_retention_days,
        "has_lenders": any(not key.trusted for key in lenders),
        "has_trusted": any(key.trusted for key in lenders),
        "lent_tiers": [name for name, tier in settings.tiers.items() if tier.lent],
        "has_overflow": any(entry.overflow_after is not None for entry in settings.cluster),
    }


def _changing() -> Json:
    settings = services().settings
    return what_is_logged() | {
        "stats": services().stats.figures(optional_caller(request.environ, services()).client),
        "notice": settings.notice,
        "needs_key": needs_key(addresses().caller(request.environ, settings), settings),
        "streaming": settings.enable_streaming,
        "keyless_models": settings.tiers.get(ANONYMOUS, NO_TIER).models,
    }


@blueprint.get("/parts/load")
def load() -> Response:
    return page("load.html", load=_load())


def _load() -> dict[int, int]:
    """Returns nothing while the database is away or slow, so that the page still opens."""
    with give_up_after(_CHART_SECONDS), contextlib.suppress(DatabaseError):
        return services().database.run(last_day)
    return {}
