"""The routes of Anthropic's Messages API. Its list of models is OpenAI's, which has both shapes."""

from typing import NotRequired

from flask import Blueprint, Response
from typing_extensions import TypedDict

from llm_server.errors import ServerError
from llm_server.generation import Json
from llm_server.routes.anthropic.fields import MessageFields
from llm_server.routes.anthropic.handler import MessagesHandler, anthropic_error
from llm_server.routes.description import JSON, Connection, Dialect, counting, generating
from llm_server.routes.general.token_counts import count_chat
from llm_server.routes.http.context import json_response
from llm_server.routes.http.sse import EVENT_STREAM, StreamEvent

blueprint = Blueprint("anthropic", __name__)
blueprint.register_error_handler(ServerError, anthropic_error)


@blueprint.post("/v1/messages")
def messages() -> Response:
    """Answer a chat, as Anthropic does."""
    return MessagesHandler().handle()


@blueprint.post("/v1/messages/count_tokens")
def count_tokens() -> Response:
    """Count a chat's tokens, as Anthropic does."""
    return json_response({"input_tokens": count_chat(MessageFields)})


class AnthropicUsage(TypedDict):
    input_tokens: int
    output_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int


class AnthropicMessage(TypedDict):
    id: str
    type: str
    role: str
    model: str
    content: list[Json]
    stop_reason: str | None
    stop_sequence: str | None
    usage: AnthropicUsage


class AnthropicCount(TypedDict):
    input_tokens: int


class AnthropicProblem(TypedDict):
    type: str
    message: str
    details: NotRequired[Json]


class AnthropicError(TypedDict):
    type: str
    error: AnthropicProblem


_EXAMPLE = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}

DIALECT = Dialect(
    blueprint,
    {
        "messages": generating(
            {JSON: AnthropicMessage, EVENT_STREAM: StreamEvent}, MessageFields, _EXAMPLE
        ),
        "count_tokens": counting(AnthropicCount, MessageFields, _EXAMPLE),
    },
    (Connection("Claude Code, Anthropic SDK", "ANTHROPIC_BASE_URL", ""),),
    AnthropicError,
)
