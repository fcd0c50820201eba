"""The routes of OpenAI's Responses API. Nothing is stored, so clients send the whole history."""

from flask import Blueprint, Response
from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from llm_server.errors import ServerError
from llm_server.generation import Json
from llm_server.routes.description import JSON, Dialect, counting, generating
from llm_server.routes.general.token_counts import count_chat
from llm_server.routes.http.context import json_response
from llm_server.routes.http.sse import EVENT_STREAM, StreamEvent
from llm_server.routes.openai.handler import openai_error
from llm_server.routes.responses.fields import ResponseFields
from llm_server.routes.responses.handler import ResponsesHandler

blueprint = Blueprint("responses", __name__)
blueprint.register_error_handler(ServerError, openai_error)


@blueprint.post("/v1/responses")
@blueprint.post("/responses")
def respond() -> Response:
    """Answer a chat, as OpenAI's Responses API does."""
    return ResponsesHandler().handle()


@blueprint.post("/v1/responses/input_tokens")
@blueprint.post("/responses/input_tokens")
def input_tokens() -> Response:
    """Count a chat's tokens, as OpenAI's Responses API does."""
    count = count_chat(ResponseFields)
    return json_response({"object": "response.input_tokens", "input_tokens": count})


@with_config(ConfigDict(extra="allow"))
class ResponseObject(TypedDict):
    id: str
    object: str
    created_at: int
    status: str
    model: str
    output: list[Json]
    incomplete_details: Json | None
    usage: Json


class InputTokens(TypedDict):
    object: str
    input_tokens: int


_EXAMPLE = {"input": "Hello", "max_output_tokens": 16}

DIALECT = Dialect(
    blueprint,
    {
        "respond": generating(
            {JSON: ResponseObject, EVENT_STREAM: StreamEvent}, ResponseFields, _EXAMPLE
        ),
        "input_tokens": counting(InputTokens, ResponseFields, _EXAMPLE),
    },
)
