"""Which model answers a request, and which are listed."""

import re
from typing import NamedTuple
from wsgiref.types import WSGIEnvironment

from flask import request

from llm_server.accounts.caller import Caller
from llm_server.accounts.routing import RoutingPolicy
from llm_server.cluster.cluster import Cluster
from llm_server.cluster.model import Model
from llm_server.errors import Forbidden, InvalidRequest, NotFound, ServerError
from llm_server.generation import Generation, Kind
from llm_server.routes.http.callers import optional_caller
from llm_server.routes.http.context import services
from llm_server.routes.http.paths import model_in_url
from llm_server.tasks import Task

_WORK: dict[Kind, str] = {"chat": "write text", "embedding": "embed", "rerank": "rerank"}
_STOCK_NAME = re.compile(
    r"((openai|anthropic|google)/)?"
    r"(gpt-(?!oss|j|neo)|chatgpt-|o\d\b|codex-|claude-|gemini-"
    r"|text-(davinci|embedding)-|davinci|rerank-)",
    re.IGNORECASE,
)


def model_for(
    task: Task, caller: Caller, environ: WSGIEnvironment, cluster: Cluster, is_lenient: bool
) -> Model:
    """`is_lenient` takes an unknown name for the default, where that can do no harm."""
    if model := _in_url(environ, cluster, caller) or cluster.find(task.model):
        return model
    if task.model and not (is_lenient and _means_default(task, caller, cluster)):
        raise _unknown(caller, cluster)
    if task.kind != "chat":
        _check_default(task, caller, cluster)
    # A key with no model of this kind gets the usual default, and so is told that it may not.
    allowed = allowed_models(caller, cluster) if caller.models else ()
    return cluster.default([model for model in allowed if model.kind == task.kind], task.kind)


def _means_default(task: Task, caller: Caller, cluster: Cluster) -> bool:
    """A misspelt name must not get another model. Many clients come with a vendor's name set."""
    if task.model in cluster.lendable:
        return False
    if _STOCK_NAME.match(task.model):
        return True
    allowed = {
        model.pool: model for model in allowed_models(caller, cluster)
    }  # Presets do not count.
    usable = (model for model in allowed.values() if model.kind == task.kind)
    return sum(bool(RoutingPolicy(caller).view(model).backends) for model in usable) <= 1


def check_model(model: Model, task: Task, caller: Caller, cluster: Cluster) -> None:
    _check_allowed(model, caller, cluster)
    if model.kind != task.kind:
        if _is_unseen(model):
            raise model.unavailable()
        message = f"The model {model.name} cannot {_WORK[task.kind]}: its kind is {model.kind}."
        allowed = allowed_models(caller, cluster)
        if able := ", ".join(other.name for other in allowed if other.kind == task.kind):
            message += f" Use one of: {able}."
        raise InvalidRequest(message, code="wrong_model_kind", field="model")


class VisibleModel(NamedTuple):
    name: str
    model: Model
    context: int | None


def model_in_question(asked: str = "", *, must_be_known: bool = False) -> VisibleModel:
    """Returns the model for discovery or a token count. Raises if the caller cannot use it now."""
    environ, cluster = request.environ, services().cluster
    caller = optional_caller(environ, services())
    if must_be_known and not cluster.find(asked):
        raise _unknown(caller, cluster)
    model = model_for(Generation(model=asked), caller, environ, cluster, is_lenient=True)
    _check_allowed(model, caller, cluster)
    model = RoutingPolicy(caller).require(model)
    if not (must_be_known or model.usable()):
        raise model.unavailable()
    return VisibleModel(model.name, model, caller.within_context(model.context_size))


def named_model(name: str) -> VisibleModel:
    """Returns that model, even if it is down or the URL's prefix names another."""
    cluster, caller = services().cluster, optional_caller(request.environ, services())
    if not (model := cluster.find(name)):
        raise _unknown(caller, cluster)
    _check_allowed(model, caller, cluster)
    shown = name if name in model.settings.aliases else model.name
    return VisibleModel(shown, model, caller.within_context(model.context_size))


def listed_models() -> list[VisibleModel]:
    """Returns the models that are up, under each name. The default comes first."""
    cluster, caller = services().cluster, optional_caller(request.environ, services())
    if _in_url(request.environ, cluster, caller):
        listed = [model_in_question().model]
    elif cluster.can_serve:
        default = model_for(Generation(), caller, request.environ, cluster, is_lenient=True)
        allowed = allowed_models(caller, cluster)
        listed = sorted(allowed, key=lambda model: (model is not default, model.kind != "chat"))
    else:
        raise cluster.unavailable()
    return [
        VisibleModel(name, model, caller.within_context(model.context_size))
        for model in map(RoutingPolicy(caller).view, listed)
        if model.usable()
        for name in (model.name, *model.settings.aliases)
    ]


def allowed_models(caller: Caller, cluster: Cluster) -> list[Model]:
    models = list(cluster.models.values())
    for names in filter(None, caller.model_lists):
        named = {model.name for model in map(cluster.find, names) if model}
        models = [model for model in models if model.name in named]
    return models


def _check_allowed(model: Model, caller: Caller, cluster: Cluster) -> None:
    if (names := caller.models) and model not in (allowed := allowed_models(caller, cluster)):
        names = (
            tuple(model.name for model in allowed) if all(caller.model_lists) and allowed else names
        )
        who = "This key" if caller.key else "A caller without a key"
        message = f"{who} may not use the model {model.name}, only {', '.join(names)}."
        raise Forbidden(message, code="model_not_allowed")


def _in_url(environ: WSGIEnvironment, cluster: Cluster, caller: Caller) -> Model | None:
    try:
        return model_in_url(environ, cluster)
    except NotFound:
        raise _unknown(caller, cluster) from None


def _unknown(caller: Caller, cluster: Cluster) -> ServerError:
    return cluster.unknown_model([model.name for model in allowed_models(caller, cluster)])


def _is_unseen(model: Model) -> bool:
    """An engine that has not answered yet may still say that the model is of another kind."""
    kinds = (backend.engine or model.capabilities_of(backend).kind for backend in model.backends)
    is_known = any(kinds)
    return not (model.settings.kind or is_known)


def _check_default(task: Task, caller: Caller, cluster: Cluster) -> None:
    """Vectors of another model than the one that was meant would poison the member's index."""
    names = [model.name for model in cluster.of_kind(task.kind)]
    needs_care = bool(task.model) and task.kind == "embedding"
    if needs_care and names and (len(names) > 1 or cluster.has_embedded_as(task.model)):
        allowed = allowed_models(caller, cluster)
        known = ", ".join(model.name for model in allowed if model.kind == task.kind)
        message = f"Unknown model. This server's embedding models are: {known}."
        raise NotFound(message, code="model_not_found")
    if (needs_care or not names) and not cluster.knows_every_model:
        raise cluster.unavailable()
    if not names:
        raise NotFound(f"This server has no model of the kind {task.kind}.", code="model_not_found")
