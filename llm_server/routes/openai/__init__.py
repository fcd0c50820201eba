"""The routes of OpenAI's API. The SDK appends its paths to any base URL, with `/v1` or without."""

from typing import NotRequired

from flask import Blueprint, Response, request
from typing_extensions import TypedDict

from llm_server.generation import Json
from llm_server.routes.description import JSON, Connection, Dialect, about_a_model, generating
from llm_server.routes.http.context import json_response
from llm_server.routes.http.models import VisibleModel, listed_models, named_model
from llm_server.routes.http.sse import EVENT_STREAM, StreamEvent
from llm_server.routes.openai.chat import ChatFields, ChatHandler
from llm_server.routes.openai.completions import CompletionFields, CompletionHandler

blueprint = Blueprint("openai", __name__)


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[Json]
    completion_tokens_details: NotRequired[Json]


class _Choice(TypedDict):
    index: int
    logprobs: Json | None
    finish_reason: str


class _Reply(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: Usage


class AssistantMessage(TypedDict):
    role: str
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    refusal: NotRequired[str]
    tool_calls: NotRequired[list[Json]]


class ChatChoice(_Choice):
    message: AssistantMessage


class ChatReply(_Reply):
    choices: list[ChatChoice]


class CompletionChoice(_Choice):
    text: str


class CompletionReply(_Reply):
    choices: list[CompletionChoice]


class ListedModel(TypedDict):
    id: str
    object: str
    created: int
    owned_by: str
    max_model_len: int | None
    kind: str
    type: str
    display_name: str
    lifecycle: str
    max_input_tokens: int | None
    created_at: str


class ModelList(TypedDict):
    object: str
    data: list[ListedModel]
    has_more: bool
    first_id: str | None
    last_id: str | None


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
    listed = list(map(_describe, listed_models()))
    return json_response({"object": "list", **_page(listed)})


def _page(listed: list[ListedModel]) -> Json:
    """Pages the list as Anthropic's SDK expects. With no query, all of it is returned."""
    ids, query = [model["id"] for model in listed], request.args
    after, before, limit = query.get("after_id"), query.get("before_id"), query.get("limit", 0, int)
    start = ids.index(after) + 1 if after in ids else len(ids) if after else 0
    within = listed[start : ids.index(before) if before in ids else None]
    page = within if limit < 1 else within[-limit:] if before else within[:limit]
    first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    return {"data": page, "has_more": len(page) < len(within), "first_id": first, "last_id": last}


@blueprint.get("/v1/models/<path:name>")
def one_model(name: str) -> Response:
    """One model."""
    return json_response(_describe(named_model(name)))


def _describe(seen: VisibleModel) -> ListedModel:
    name, model, context = seen
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "llm-server",
        "max_model_len": context,
        "kind": model.kind,
        "type": "model",  # this and the rest are Anthropic's
        "display_name": name,
        "lifecycle": "active",
        "max_input_tokens": context,
        "created_at": "1970-01-01T00:00:00Z",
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
        Connection("OpenAI SDK, Codex, Open WebUI", "The base URL", "/openai/v1"),
        Connection("SillyTavern", "Chat Completion, source Custom", "/openai/v1"),
    ),
)
