"""`/openapi.json`: the routes from Flask's map, their summaries from the views' docstrings, and the
rest from each dialect's operations, whose types pydantic turns into schemas."""

import inspect
import re
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

from flask import Blueprint, Response, current_app
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from werkzeug.routing import Rule

from llm_server.generation import Json
from llm_server.routes.description import JSON, REFUSALS, Dialect, Operation
from llm_server.routes.http.context import dialects, json_response
from llm_server.routes.http.origin import public_origin

blueprint = Blueprint("openapi", __name__)

_DESCRIPTION = """\
Every route also answers under `/api`, `/openai`, `/<model>` and `/<model>/api`, and any of \
those may follow `/key/<key>`. Unknown fields in a request are ignored, and null means "not set"."""
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
    "query": {"type": "apiKey", "in": "query", "name": "key"},
}

Schemas = Mapping[object, Json]  # by type


@blueprint.get("/openapi.json")
def document() -> Response:
    """This document."""
    if "llm_server.openapi" not in current_app.extensions:
        current_app.extensions["llm_server.openapi"] = _build()
    servers = [{"url": public_origin().root or "/"}]
    return json_response(current_app.extensions["llm_server.openapi"] | {"servers": servers})


DIALECT = Dialect(blueprint, {"document": Operation({JSON: dict})})


def _build() -> Json:
    operations = dict(pair for api in dialects() for pair in api.by_endpoint().items())
    schemas, definitions = _schemas(list(operations.values()))
    paths: dict[str, Json] = {}
    for rule in current_app.url_map.iter_rules():
        if rule.endpoint in operations and not rule.websocket:
            path = re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", rule.rule)
            methods = _methods(rule, path, operations[rule.endpoint], schemas)
            paths.setdefault(path, {}).update(methods)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "llm-server",
            "version": version("llm-server"),
            "description": _DESCRIPTION,
        },
        "paths": paths,
        "components": {"schemas": definitions, "securitySchemes": _KEYS},
    }


def _methods(
    rule: Rule, path: str, operation: Operation, schemas: Schemas
) -> Iterator[tuple[str, Json]]:
    summary = inspect.getdoc(current_app.view_functions[rule.endpoint]) or ""
    for method in sorted((rule.methods or set()) - {"HEAD", "OPTIONS"}):
        described: Json = {
            "operationId": "_".join([method.lower(), *re.findall(r"[a-z0-9]+", path)]),
            "tags": [rule.endpoint.partition(".")[0]],
            "summary": " ".join(summary.split()),
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in rule.arguments
            ],
            "responses": _responses(operation, schemas),
        }
        if 401 in operation.refusals:
            keyless: list[Json] = [] if operation.needs_key else [{}]
            described["security"] = [*({name: []} for name in _KEYS), *keyless]
        if operation.request and method == "POST":
            body = {"schema": schemas[operation.request], "example": operation.example}
            described["requestBody"] = {"required": operation.needs_body, "content": {JSON: body}}
        yield method.lower(), described


def _responses(operation: Operation, schemas: Schemas) -> Json:
    def response(description: str, types: Mapping[str, object]) -> Json:
        content = {media: {"schema": schemas[kind]} for media, kind in types.items()}
        return {"description": description, "content": content}

    responses = {403: response("The address is blocked.", {JSON: operation.error})}
    if operation.replies:
        responses[200] = response("The reply.", operation.replies)
    else:
        responses[101] = {"description": "The websocket is open."}
    for status in operation.refusals:
        responses[status] = response(REFUSALS[status], {JSON: operation.error})
    for status, (description, media, kind) in operation.others.items():
        responses[status] = response(description, {media: kind})
    return {str(status): responses[status] for status in sorted(responses)}


def _schemas(operations: list[Operation]) -> tuple[Schemas, Json]:
    requests = {operation.request for operation in operations if operation.request}
    types: set[Any] = {*requests, *(operation.error for operation in operations)}
    for operation in operations:
        types.update(operation.replies.values(), (other[2] for other in operation.others.values()))
    found, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in types],
        ref_template="#/components/schemas/{model}",
        schema_generator=_Plain,
    )
    schemas = {kind: schema for (kind, _), schema in found.items()}
    for fields in requests:
        _allow_nulls(shared["$defs"][schemas[fields]["$ref"].rpartition("/")[2]])
    return schemas, shared["$defs"]


def _allow_nulls(request: Json) -> None:
    """A null is dropped before the model sees it."""
    null = {"type": "null"}
    for name, declared in request["properties"].items():
        if name not in request.get("required", ()) and null not in declared.get("anyOf", ()):
            request["properties"][name] = {"anyOf": [declared, null]}


class _Plain(GenerateJsonSchema):
    def dict_schema(self, schema: Any) -> Json:
        described = super().dict_schema(schema)
        return {key: value for key, value in described.items() if value is not True}
