"""Token counts, under each client's own route."""

from flask import Blueprint, Response, request
from pydantic import BaseModel, ConfigDict
from typing_extensions import TypedDict

from llm_server.errors import InvalidRequest
from llm_server.routes.description import Dialect, Operation, counting
from llm_server.routes.http.body import read_object, validated
from llm_server.routes.http.context import json_response, services
from llm_server.routes.http.counting import throttle_counts
from llm_server.routes.http.fields import at_most
from llm_server.routes.http.models import model_in_question
from llm_server.sampling import named

blueprint = Blueprint("token_counts", __name__)

_NAMES = ("prompt", "text", "content")


class CountFields(BaseModel):
    model_config = ConfigDict(
        json_schema_extra={
            "anyOf": [{"required": [it], "properties": {it: {"type": "string"}}} for it in _NAMES]
        }
    )

    prompt: str | None = named(*_NAMES)
    model: str = ""


class KoboldCount(TypedDict):
    value: int
    ids: list[int]


class VllmCount(TypedDict):
    count: int
    tokens: list[int]


class OobaCount(TypedDict):
    length: int
    tokens: list[int]


class Tokens(TypedDict):
    tokens: int


class OldOobaCount(TypedDict):
    results: list[Tokens]


@blueprint.post("/extra/tokencount")
@blueprint.post("/extra/tokenize")
def kobold_count() -> Response:
    """Count tokens, as KoboldCpp does."""
    ids = _tokenize()
    return json_response({"value": len(ids), "ids": ids})


@blueprint.post("/tokenize")
def vllm_count() -> Response:
    """Count tokens, as vLLM does."""
    ids = _tokenize()
    return json_response({"count": len(ids), "tokens": ids})


@blueprint.post("/v1/internal/encode")
@blueprint.post("/v1/internal/token-count")
@blueprint.post("/v1/token/encode")
def ooba_count() -> Response:
    """Count tokens, as oobabooga and TabbyAPI do."""
    ids = _tokenize()
    return json_response({"length": len(ids), "tokens": ids})


@blueprint.post("/v1/token-count")
def old_ooba_count() -> Response:
    """Count tokens, as oobabooga did in 2023."""
    return json_response({"results": [{"tokens": len(_tokenize())}]})


def _tokenize() -> list[int]:
    settings = services().settings
    fields = validated(CountFields, read_object(request.environ, settings))
    if fields.prompt is None:
        raise InvalidRequest("The field prompt (or text) is required.", field="prompt")
    at_most(settings.max_token_count_length, len(fields.prompt), "characters to count", "prompt")
    model = model_in_question(fields.model).model
    return services().tokenizer.tokenize(model, fields.prompt, before_asking=throttle_counts)


def _counting(reply: object) -> Operation:
    return counting(reply, CountFields, {"prompt": "Once upon a time"})


DIALECT = Dialect(
    blueprint,
    {
        "kobold_count": _counting(KoboldCount),
        "vllm_count": _counting(VllmCount),
        "ooba_count": _counting(OobaCount),
        "old_ooba_count": _counting(OldOobaCount),
    },
)
