"""Which model answers a request, and which are listed."""

from wsgiref.types import WSGIEnvironment

from llm_server.accounts.caller import Caller
from llm_server.cluster.cluster import Cluster
from llm_server.cluster.model import Model
from llm_server.errors import Forbidden, InvalidRequest, NotFound
from llm_server.generation import Kind
from llm_server.routes.http.paths import addressed_model, model_in_url
from llm_server.tasks import Task

_WORK: dict[Kind, str] = {"chat": "write text", "embedding": "embed", "rerank": "rerank"}


def model_for(
    task: Task, caller: Caller, environ: WSGIEnvironment, cluster: Cluster, is_lenient: bool
) -> Model:
    """`is_lenient` takes an unknown name for the default, where that can do no harm."""
    if model := model_in_url(environ, cluster) or cluster.find(task.model):
        return model
    if task.model and not is_lenient:
        raise cluster.unknown_model()
    if task.kind != "chat":
        _check_default(task, cluster)
    # A key with no model of this kind gets the usual default, and so is told that it may not.
    allowed = [it for it in _allowed(caller, cluster) if it.kind == task.kind]
    return cluster.default(allowed, task.kind)


def check_model(model: Model, task: Task, caller: Caller, cluster: Cluster) -> None:
    if caller.key and (names := caller.key.models) and model not in _allowed(caller, cluster):
        message = f"This key may not use the model {model.name}, only {', '.join(names)}."
        raise Forbidden(message, code="model_not_allowed")
    if model.kind != task.kind:
        if _is_unseen(model):
            raise model.unavailable()
        message = f"The model {model.name} cannot {_WORK[task.kind]}: its kind is {model.kind}."
        offered = _allowed(caller, cluster) or cluster.models.values()
        if able := ", ".join(it.name for it in offered if it.kind == task.kind):
            message += f" Use one of: {able}."
        raise InvalidRequest(message, code="wrong_model_kind", field="model")


def listed_models(environ: WSGIEnvironment, cluster: Cluster) -> list[tuple[str, Model]]:
    """Those that are up, under each of their names. Some clients take the first: the default."""
    if model_in_url(environ, cluster):
        listed = [addressed_model(environ, cluster)]
    elif cluster.can_serve:
        default = cluster.default()
        listed = sorted(
            cluster.models.values(), key=lambda it: (it is not default, it.kind != "chat")
        )
    else:
        raise cluster.unavailable()
    usable = (model for model in listed if model.usable())
    return [(name, model) for model in usable for name in (model.name, *model.settings.aliases)]


def _allowed(caller: Caller, cluster: Cluster) -> list[Model]:
    return list(filter(None, map(cluster.find, caller.key.models if caller.key else ())))


def _is_unseen(model: Model) -> bool:
    """Then only its name speaks for its kind, and its engine may yet say otherwise."""
    is_known = any(it.engine or model.offer_of(it).kind for it in model.backends)
    return not (model.settings.kind or is_known)


def _check_default(task: Task, cluster: Cluster) -> None:
    """Vectors of another model than the one that was meant would poison the member's index."""
    names = [model.name for model in cluster.of_kind(task.kind)]
    needs_care = bool(task.model) and task.kind == "embedding"
    if needs_care and names and (len(names) > 1 or cluster.has_embedded_as(task.model)):
        message = f"Unknown model. This server's embedding models are: {', '.join(names)}."
        raise NotFound(message, code="model_not_found")
    if (needs_care or not names) and not cluster.knows_every_model:
        raise cluster.unavailable()
    if not names:
        raise NotFound(f"This server has no model of the kind {task.kind}.", code="model_not_found")
