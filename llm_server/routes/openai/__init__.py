"""The routes of OpenAI's API. The SDK appends its paths to any base URL, with `/v1` or without."""

from flask import Blueprint, Response, request

from llm_server.cluster.model import Model
from llm_server.routes.description import JSON, Connection, Dialect, about_a_model, generating
from llm_server.routes.http.context import json_response, services
from llm_server.routes.http.paths import addressed_model, model_in_url
from llm_server.routes.http.sse import EVENT_STREAM, StreamEvent
from llm_server.routes.openai.chat import ChatFields, ChatHandler
from llm_server.routes.openai.completions import CompletionFields, CompletionHandler
from llm_server.routes.openai.replies import ChatReply, CompletionReply, ListedModel, ModelList

blueprint = Blueprint("openai", __name__)


@blueprint.post("/v1/chat/completions")
@blueprint.post("/chat/completions")
def chat() -> Response:
    """Answer a chat."""
    return ChatHandler().handle()


@blueprint.post("/v1/completions")
@blueprint.post("/completions")
def completions() -> Response:
    """Continue a prompt."""
    return CompletionHandler().handle()


@blueprint.get("/v1/models")
@blueprint.get("/models")
@blueprint.get("/v1/model/list")
def models() -> Response:
    """The models that are up, and their aliases. Some clients take the first: it is the default."""
    cluster = services().cluster
    if model_in_url(request.environ, cluster):
        listed = [addressed_model(request.environ, cluster)]
    elif cluster.can_serve:
        default = cluster.default()
        listed = sorted(
            cluster.models.values(), key=lambda it: (it is not default, it.kind != "chat")
        )
    else:
        raise cluster.unavailable()
    data = [
        _describe(name, model)
        for model in listed
        if model.usable()
        for name in (model.name, *model.settings.aliases)
    ]
    return json_response({"object": "list", "data": data})


@blueprint.get("/v1/models/<path:name>")
def one_model(name: str) -> Response:
    """One model."""
    if not (model := services().cluster.find(name)):
        raise services().cluster.unknown_model()
    return json_response(_describe(name if name in model.settings.aliases else model.name, model))


def _describe(name: str, model: Model) -> ListedModel:
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "llm-server",
        "max_model_len": model.context_size,
    }


DIALECT = Dialect(
    blueprint,
    {
        "chat": generating(
            {JSON: ChatReply, EVENT_STREAM: StreamEvent},
            ChatFields,
            {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16},
        ),
        "completions": generating(
            {JSON: CompletionReply, EVENT_STREAM: StreamEvent},
            CompletionFields,
            {"prompt": "Once upon a time", "max_tokens": 16},
        ),
        "models": about_a_model(ModelList),
        "one_model": about_a_model(ListedModel),
    },
    (
        Connection("OpenAI SDK", "The value of base_url", "/openai/v1"),
        Connection("SillyTavern", "Chat Completion, source Custom", "/openai/v1"),
    ),
)
