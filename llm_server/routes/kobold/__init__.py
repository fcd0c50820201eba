"""The routes of KoboldAI and KoboldCpp."""

from typing import NotRequired

from flask import Blueprint, Response, request
from typing_extensions import TypedDict

from llm_server.generation import Json
from llm_server.routes.description import (
    JSON,
    Connection,
    Dialect,
    Operation,
    about_a_model,
    generating,
)
from llm_server.routes.http.body import read_object, validated
from llm_server.routes.http.callers import known_caller, optional_caller
from llm_server.routes.http.context import json_response, services
from llm_server.routes.http.models import model_in_question
from llm_server.routes.http.sse import EVENT_STREAM, StreamEvent
from llm_server.routes.kobold.handler import (
    GenkeyFields,
    KoboldFields,
    KoboldHandler,
    KoboldStreamHandler,
)

blueprint = Blueprint("kobold", __name__)

_CONTEXT_IF_UNKNOWN = 4096


@blueprint.post("/v1/generate")
def generate() -> Response:
    """Continue a prompt."""
    return KoboldHandler().handle()


@blueprint.post("/extra/generate/stream")
def generate_stream() -> Response:
    """Continue a prompt, as server-sent events."""
    return KoboldStreamHandler().handle()


@blueprint.route("/extra/generate/check", methods=["GET", "POST"])
def check() -> Response:
    """The text so far of the caller's generation with this genkey."""
    found = _ask("check")
    return json_response({"results": [{"text": found[0]["text"] if found else ""}]})


@blueprint.post("/extra/abort")
def abort() -> Response:
    """Stop the caller's generation with this genkey. It returns its text so far."""
    return json_response({"success": True, "done": bool(_ask("abort"))})


def _ask(action: str) -> list[Json]:
    environ, settings = request.environ, services().settings
    genkey = validated(GenkeyFields, read_object(environ, settings, optional=True)).genkey
    if not genkey:  # those clients also disconnect, which is what stops their generation
        return []
    caller = known_caller(environ, services(), required=False)
    return services().rpc.ask({action: caller.scope(genkey)}, first_only=True)


@blueprint.get("/v1/model")
def model() -> Response:
    """The model's name. `id` is for TabbyAPI's clients."""
    name = model_in_question().name
    return json_response({"result": name, "id": name})


@blueprint.get("/v1/info/version")
def api_version() -> Response:
    """The version of KoboldAI's API."""
    return json_response({"result": "1.2.5"})


@blueprint.get("/extra/version")
def koboldcpp_version() -> Response:
    """The KoboldCpp release whose extensions work here."""
    # Below 1.88, from which Lite sends placeholders for the server to expand.
    return json_response({"result": "KoboldCpp", "version": "1.76"})


@blueprint.get("/v1/config/max_context_length")
@blueprint.get("/extra/true_max_context_length")
def context_length() -> Response:
    """The model's context size."""
    size = model_in_question().context
    return json_response({"value": size or _CONTEXT_IF_UNKNOWN})


@blueprint.get("/v1/config/max_length")
def reply_length() -> Response:
    """The longest reply."""
    caller = optional_caller(request.environ, services())
    return json_response({"value": caller.within_length(services().settings.max_new_tokens)})


class KoboldText(TypedDict):
    text: str


class KoboldResult(KoboldText):
    finish_reason: str
    prompt_tokens: NotRequired[int]
    completion_tokens: NotRequired[int]


class KoboldReply(TypedDict):
    results: list[KoboldResult]


class TextSoFar(TypedDict):
    results: list[KoboldText]


class AbortReply(TypedDict):
    success: bool
    done: bool


class ApiVersion(TypedDict):
    result: str


class KoboldCppVersion(ApiVersion):
    version: str


class KoboldModel(TypedDict):
    result: str
    id: str


class Length(TypedDict):
    value: int


def _by_genkey(reply: object) -> Operation:
    refusals, example = (400, 401, 408, 413, 415, 503), {"genkey": "KCPP1234"}
    return Operation({JSON: reply}, refusals, GenkeyFields, example=example, needs_body=False)


_EXAMPLE = {"prompt": "Once upon a time", "max_length": 16}

DIALECT = Dialect(
    blueprint,
    {
        "generate": generating({JSON: KoboldReply}, KoboldFields, _EXAMPLE),
        "generate_stream": generating({EVENT_STREAM: StreamEvent}, KoboldFields, _EXAMPLE),
        "check": _by_genkey(TextSoFar),
        "abort": _by_genkey(AbortReply),
        "model": about_a_model(KoboldModel),
        "api_version": Operation({JSON: ApiVersion}),
        "koboldcpp_version": Operation({JSON: KoboldCppVersion}),
        "context_length": about_a_model(Length),
        "reply_length": Operation({JSON: Length}),
    },
    (
        Connection("SillyTavern", "Text Completion, type KoboldCpp", ""),
        Connection("KoboldAI clients", "KoboldAI Lite, or KoboldAI Classic in SillyTavern", "/api"),
    ),
)
