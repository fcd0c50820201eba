"""`/openapi.json`: the routes from Flask's map, their summaries from the views' docstrings, and
their requests from the models that check them. Only the replies are described by hand."""

import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from types import MappingProxyType, NoneType, UnionType
from typing import get_args

from flask import Blueprint, Flask, Response, current_app
from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import models_json_schema
from werkzeug.routing import Rule

from llm_server.database.keys import Key
from llm_server.generation import Json
from llm_server.routes.general.token_counts import CountFields
from llm_server.routes.http.context import json_response
from llm_server.routes.kobold.handler import GenkeyFields, KoboldFields
from llm_server.routes.openai.chat import ChatFields
from llm_server.routes.openai.completions import CompletionFields
from llm_server.routes.pages.origin import public_origin

blueprint = Blueprint("openapi", __name__)

_DESCRIPTION = """\
Every route also answers under `/api`, `/openai`, `/<model>` and `/<model>/api`, and any of \
those may follow `/key/<key>`. Unknown fields in a request are ignored, and null means "not set"."""

_JSON, _EVENTS, _TEXT = "application/json", "text/event-stream", "text/plain"
_EVENT = {"data": str}  # each event of a stream
_SCHEMAS = "#/components/schemas/"
_TYPES: Mapping[object, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    dict: "object",
    NoneType: "null",
}
_REFUSALS: Mapping[int, str] = {
    400: "The request is not valid, does not fit the context, or was flagged.",
    401: "The key is missing, unknown, expired or revoked.",
    403: "The address is blocked, or the key is spent or may not use this model.",
    404: "The model is unknown.",
    408: "The request's body did not arrive in time.",
    413: "The request is too large.",
    429: "A limit was reached. See `Retry-After`.",
    503: "The server cannot do this now: a backend, the queue or the database is away or full.",
}


@dataclass(frozen=True)
class Operation:
    """`replies` holds a shape for each media type. In a shape, a dict is an object whose fields
    are required unless their names end in `?`, a list is an array, and a string names a schema."""

    replies: Mapping[str, object]
    refusals: tuple[int, ...] = ()
    request: type[BaseModel] | None = None
    others: Mapping[int, tuple[str, str, object]] = field(default_factory=dict)


def _openai_reply(**choice: object) -> Mapping[str, object]:
    common = {"index": int, "logprobs": dict | None, "finish_reason": str}
    reply = {"id": str, "object": str, "created": int, "model": str, "choices": [common | choice]}
    usage = {"prompt_tokens": int, "completion_tokens": int, "total_tokens": int}
    return {_JSON: reply | {"usage": usage}, _EVENTS: _EVENT}


def _counting(reply: object) -> Operation:
    return Operation({_JSON: reply}, (400, 404, 408, 413, 429, 503), CountFields)


def _by_genkey(reply: object) -> Operation:
    return Operation({_JSON: reply}, (400, 401, 408, 413, 503), GenkeyFields)


def _of_model(reply: object) -> Operation:
    return Operation({_JSON: reply}, (404, 503))


_ANY_REFUSAL = tuple(_REFUSALS)
_ERROR = {
    "error": {"message": str, "type": str, "param": str | None, "code": str},
    "detail?": {"msg": str, "type": str},
    "result?": str,
}
_MODEL = {"id": str, "object": str, "created": int, "owned_by": str, "max_model_len": int | None}
_RESULT = {"text": str, "finish_reason": str, "prompt_tokens?": int, "completion_tokens?": int}
_QUEUE = {"queued": int, "processing": int, "estimated_wait_sec": float}
_MODEL_FIGURES = _QUEUE | {
    "online": bool,
    "aliases": [str],
    "context_size": int | None,
    "slots": int,
    "tokens_per_second": float,
}
_STATS = {
    "online": bool,
    "reason": str | None,
    "uptime_sec": int,
    "default_model": str | None,
    "queue": _QUEUE,
    "models": {"*": _MODEL_FIGURES},
    "active_users": {"last_5_minutes?": int, "last_24_hours?": int},
}
_USAGE = {
    "key": "Key",
    "used": {"uses": int, "tokens_today": int},
    "remaining": {"uses": int | None, "tokens_today": int | None},
    "usage": [
        {"day": str, "model": str, "requests": int, "prompt_tokens": int, "response_tokens": int}
    ],
}
_UNHEALTHY = ("No request could be served now.", _JSON, {"status": str, "reason": str})

_OPERATIONS = MappingProxyType(
    {
        "kobold.generate": Operation({_JSON: {"results": [_RESULT]}}, _ANY_REFUSAL, KoboldFields),
        "kobold.generate_stream": Operation({_EVENTS: _EVENT}, _ANY_REFUSAL, KoboldFields),
        "kobold.check": _by_genkey({"results": [{"text": str}]}),
        "kobold.abort": _by_genkey({"success": bool, "done": bool}),
        "kobold.model": _of_model({"result": str, "id": str}),
        "kobold.api_version": Operation({_JSON: {"result": str}}),
        "kobold.koboldcpp_version": Operation({_JSON: {"result": str, "version": str}}),
        "kobold.context_length": _of_model({"value": int}),
        "kobold.reply_length": Operation({_JSON: {"value": int}}),
        "ooba.not_a_websocket": Operation({}, others={400: ("Not a websocket.", _TEXT, str)}),
        "ooba.model_info": _of_model({"model_name": str, "lora_names": [str]}),
        "openai.chat": Operation(
            _openai_reply(message={"role": str, "content": str | None, "tool_calls?": [dict]}),
            _ANY_REFUSAL,
            ChatFields,
        ),
        "openai.completions": Operation(_openai_reply(text=str), _ANY_REFUSAL, CompletionFields),
        "openai.models": _of_model({"object": str, "data": [_MODEL]}),
        "openai.one_model": _of_model(_MODEL),
        "token_counts.kobold_count": _counting({"value": int, "ids": [int]}),
        "token_counts.vllm_count": _counting({"count": int, "tokens": [int]}),
        "token_counts.ooba_count": _counting({"length": int, "tokens": [int]}),
        "token_counts.old_ooba_count": _counting({"results": [{"tokens": int}]}),
        "operations.health": Operation({_JSON: {"status": str}}, others={503: _UNHEALTHY}),
        "operations.stats": Operation({_JSON: _STATS}),
        "operations.usage": Operation({_JSON: _USAGE}, (401, 503)),
        "operations.metrics": Operation({_TEXT: str}),
        "openapi.document": Operation({_JSON: dict}),
    }
)
_EXAMPLES: Mapping[type[BaseModel], Json] = {
    KoboldFields: {"prompt": "Once upon a time", "max_length": 16},
    ChatFields: {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16},
    CompletionFields: {"prompt": "Once upon a time", "max_tokens": 16},
    CountFields: {"prompt": "Once upon a time"},
    GenkeyFields: {"genkey": "KCPP1234"},
}


@blueprint.get("/openapi.json")
def document() -> Response:
    """This document."""
    if "llm_server.openapi" not in current_app.extensions:
        current_app.extensions["llm_server.openapi"] = _build(current_app)
    servers = [{"url": public_origin().root or "/"}]
    return json_response(current_app.extensions["llm_server.openapi"] | {"servers": servers})


def _build(app: Flask) -> Json:
    paths: dict[str, Json] = {}
    for rule in app.url_map.iter_rules():
        if rule.endpoint in _OPERATIONS:
            path = re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule)
            paths.setdefault(path, {}).update(_operations(app, rule, path))
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "llm-server",
            "version": version("llm-server"),
            "description": _DESCRIPTION,
        },
        "paths": paths,
        "components": {
            "schemas": _request_schemas() | {"Error": _schema(_ERROR), "Key": _key_schema()},
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "header": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
                "query": {"type": "apiKey", "in": "query", "name": "key"},
            },
        },
    }


def _operations(app: Flask, rule: Rule, path: str) -> Iterator[tuple[str, Json]]:
    operation = _OPERATIONS[rule.endpoint]
    for method in sorted((rule.methods or set()) - {"HEAD", "OPTIONS"}):
        described: Json = {
            "operationId": "_".join([method.lower(), *re.findall(r"[a-z0-9]+", path)]),
            "tags": [rule.endpoint.partition(".")[0]],
            "summary": " ".join((inspect.getdoc(app.view_functions[rule.endpoint]) or "").split()),
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": _schema(str)}
                for name in rule.arguments
            ],
            "responses": _responses(operation),
        }
        if 401 in operation.refusals:
            keyless: list[Json] = [] if rule.endpoint == "operations.usage" else [{}]
            described["security"] = [{"bearer": []}, {"header": []}, {"query": []}, *keyless]
        if (fields := operation.request) and method == "POST":
            body = {"schema": _schema(fields.__name__), "example": _EXAMPLES[fields]}
            is_required = fields is not GenkeyFields
            described["requestBody"] = {"required": is_required, "content": {_JSON: body}}
        yield method.lower(), described


def _responses(operation: Operation) -> Json:
    def response(description: str, shapes: Mapping[str, object]) -> Json:
        content = {kind: {"schema": _schema(shape)} for kind, shape in shapes.items()}
        return {"description": description, "content": content}

    responses = {403: response("The address is blocked.", {_JSON: "Error"})}
    if operation.replies:
        responses[200] = response("The reply.", operation.replies)
    else:
        responses[101] = {"description": "The websocket is open."}
    for status in operation.refusals:
        responses[status] = response(_REFUSALS[status], {_JSON: "Error"})
    for status, (description, kind, shape) in operation.others.items():
        responses[status] = response(description, {kind: shape})
    return {str(status): responses[status] for status in sorted(responses)}


def _request_schemas() -> Json:
    _, found = models_json_schema(
        [(fields, "validation") for fields in _EXAMPLES], ref_template=_SCHEMAS + "{model}"
    )
    schemas: Json = found["$defs"]
    for fields in _EXAMPLES:  # a null is dropped before the model sees it
        schema = schemas[fields.__name__]
        for name, declared in schema["properties"].items():
            forms = declared.get("anyOf", [declared])
            if name not in schema.get("required", ()) and _schema(NoneType) not in forms:
                schema["properties"][name] = {"anyOf": [declared, _schema(NoneType)]}
    texts = ({name: str} for name in ("prompt", "text", "content"))
    schemas[CountFields.__name__]["anyOf"] = [_schema(text) for text in texts]
    return schemas


def _key_schema() -> Json:
    schema = TypeAdapter(Key).json_schema()
    schema["properties"]["state"] = _schema(str)
    return schema


def _schema(shape: object) -> Json:
    match shape:
        case str():
            return {"$ref": _SCHEMAS + shape}
        case [item]:
            return {"type": "array", "items": _schema(item)}
        case {"*": value}:
            return {"type": "object", "additionalProperties": _schema(value)}
        case dict():
            properties = {name.rstrip("?"): _schema(value) for name, value in shape.items()}
            required = [name for name in shape if not name.endswith("?")]
            return {"type": "object", "properties": properties, "required": required}
        case UnionType():
            return {"type": [_TYPES[member] for member in get_args(shape)]}
        case _:
            return {"type": _TYPES[shape]}
