"""Token counts, under each client's own route."""

import contextlib
from dataclasses import replace
from functools import partial

from flask import Blueprint, Response, request
from pydantic import BaseModel, ConfigDict
from typing_extensions import TypedDict

from llm_server.errors import InvalidRequest, TooLarge, TooManyRequests
from llm_server.queue.connection import QueueUnavailable
from llm_server.routes.description import Dialect, Operation, counting
from llm_server.routes.http.body import read_object, validated
from llm_server.routes.http.callers import addresses, known_caller
from llm_server.routes.http.context import json_response, services
from llm_server.routes.http.fields import GenerationFields, at_most
from llm_server.routes.http.models import model_in_question
from llm_server.routes.http.receiving import reservation_of
from llm_server.sampling import named
from llm_server.text.fitting import estimate_tokens
from llm_server.text.prompts import with_system_text

blueprint = Blueprint("token_counts", __name__)

# Some clients send no key with a count. Strangers' counts are small, and go one at a time.
_MAX_STRANGERS_BYTES = 256 << 10
_CHARACTERS_PER_COUNT = 2000
_NAMES = ("prompt", "text", "content")


class CountFields(BaseModel):
    model_config = ConfigDict(
        json_schema_extra={
            "anyOf": [
                {"required": [name], "properties": {name: {"type": "string"}}} for name in _NAMES
            ]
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
    is_stranger = reservation_of(request.environ).standing == "stranger"
    if is_stranger:
        settings = settings.model_copy(update={"max_request_bytes": _MAX_STRANGERS_BYTES})
    try:
        fields = validated(CountFields, read_object(request.environ, settings))
    except TooLarge as error:
        raise TooLarge(f"{error}{' Send your key to count more.' * is_stranger}") from None
    if fields.prompt is None:
        raise InvalidRequest("The field prompt (or text) is required.", field="prompt")
    at_most(settings.max_token_count_length, len(fields.prompt), "characters to count", "prompt")
    model = model_in_question(fields.model).model
    throttle = partial(
        throttle_counts, 1 + is_stranger * len(fields.prompt) // _CHARACTERS_PER_COUNT
    )
    with services().byte_budget.counting_for_strangers if is_stranger else contextlib.nullcontext():
        return services().tokenizer.tokenize(model, fields.prompt, before_asking=throttle)


def count_chat(fields: type[GenerationFields]) -> int:
    settings = services().settings
    known_caller(request.environ, services())
    chat = validated(fields, read_object(request.environ, settings)).generation(settings)
    limit = settings.max_token_count_length
    at_most(limit, sum(map(len, chat.texts())), "characters to count", "messages")
    model = model_in_question(chat.model).model
    throttle_counts()
    chat = replace(chat, model=model.name, max_tokens=1)
    if model.settings.system_prompt:
        chat = with_system_text(chat, model.settings.system_prompt)
    return services().tokenizer.count_prompt(model, chat) or estimate_tokens(chat)


def throttle_counts(weight: int = 1) -> None:
    settings = services().settings
    limit = settings.token_counts_per_minute
    network = addresses().caller(request.environ, settings).network
    with contextlib.suppress(QueueUnavailable):  # counting can go on without Redis
        if wait := services().store.throttle(f"count:{network}", limit, 60, weight):
            message = f"Too many token counts: the limit is {limit} a minute."
            raise TooManyRequests(message, limit=limit, retry_after=wait)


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
