"""`/openapi.json` says what the server does."""

import re
from unittest.mock import Mock

import pytest
from jsonschema import Draft202012Validator, ValidationError, validators

from llm_server.app import create_app
from llm_server.routes.openai.chat import ChatFields
from tests.support.engine import Engine
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("openapi")

PROBES = {
    "a list for a body": ("", {"json": []}),
    "no key": ("", {}),
    "a blocked address": ("", {"ip": "10.0.2.1"}),
    "an unknown model": ("/unknown", {}),
}
# What each probe gets, in that order, from these routes.
STATUSES = {
    (400, 200, 403, 404): """
        /v1/generate /extra/generate/stream /chat/completions /v1/chat/completions /completions
        /v1/completions /extra/tokenize /extra/tokencount /tokenize /v1/token/encode
        /v1/internal/token-count /v1/internal/encode /v1/token-count /v1/messages
        /v1/messages/count_tokens /v1/responses /responses /v1/responses/input_tokens
        /responses/input_tokens /api/chat /api/generate /api/show /api/embed /api/embeddings
        /v1/embeddings /embeddings /extra/embeddings /v1/rerank /v2/rerank /rerank""",
    (400, 200, 403, 200): "/extra/generate/check /extra/abort",
    (200, 200, 403, 404): """
        /v1/model /extra/true_max_context_length /v1/config/max_context_length
        /v1/internal/model/info /v1/model/list /models /v1/models /api/tags""",
    (200, 200, 403, 200): """
        /v1/info/version /extra/version /v1/config/max_length /v1/models/test-model
        /health /health/live /stats
        /metrics /openapi.json /api/ps /api/version""",
    (400, 400, 403, 400): "/v1/stream",
    (401, 401, 403, 401): "/usage /v1/lend",
    (400, 404, 403, 404): "/join",
}


@pytest.fixture(scope="module")
def server():
    with (
        Engine() as engine,
        Engine(model="embedder", kind="embedding") as embedder,
        Engine(model="ranker", kind="rerank") as ranker,
        serving(engine, embedder, ranker, blocked_addresses=["10.0.2.1"]) as it,
    ):
        yield it


@pytest.fixture(scope="module")
def document(server):
    return server.get("/openapi.json").json()


def operations(document):
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield method, path.replace("{name}", "test-model"), operation


def example_of(operation):
    return (
        operation.get("requestBody", {})
        .get("content", {})
        .get("application/json", {})
        .get("example")
    )


def only_named_properties(validator, properties, value, schema):
    keywords = Draft202012Validator.VALIDATORS
    yield from keywords["properties"](validator, properties, value, schema)
    if "additionalProperties" not in schema:
        yield from keywords["additionalProperties"](validator, False, value, schema)


# Stricter than JSON Schema: a field that the schema does not name is a mistake, and 1.0 is no
# integer, as it is not for a typed client.
Strict = validators.extend(
    Draft202012Validator,
    {"properties": only_named_properties},
    type_checker=Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, x: type(x) is int),
)


def check(value, schema, document):
    Strict(schema | {"components": document["components"]}).validate(value)


def check_response(response, operation, document):
    content = operation["responses"][str(response.status_code)]["content"]
    kind = response.headers["Content-Type"].partition(";")[0]
    body = response.json() if kind == "application/json" else response.text
    events = [{"data": data} for data in re.findall(r"(?m)^data: (.*)", response.text)]
    for value in events if kind == "text/event-stream" else [body]:
        check(value, content[kind]["schema"], document)


@pytest.mark.parametrize("wrong", [{"n": 1, "unnamed": 1}, {"n": 1.0}, {"n": "1"}, {}])
def test_the_check_is_strict_behind_references_and_alternatives(wrong):
    part = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    document = {"components": {"schemas": {"Part": part}}}
    schema = {"items": {"anyOf": [{"$ref": "#/components/schemas/Part"}, {"type": "null"}]}}

    check([{"n": 1}, None], schema, document)
    with pytest.raises(ValidationError):
        check([wrong], schema, document)


def test_every_public_route_is_described_and_no_other(document):
    routes = {
        (method.lower(), rule.rule.replace("<path:name>", "test-model"))
        for rule in create_app(Mock()).url_map.iter_rules()
        for method in rule.methods - {"HEAD", "OPTIONS"}
        if not rule.endpoint.startswith(("pages.", "admin_api."))
    }

    described = list(operations(document))

    assert {(method, path) for method, path, _ in described} == routes
    assert len({operation["operationId"] for *_, operation in described}) == len(described)
    assert all(operation["summary"] for *_, operation in described)


def test_requests_are_described_by_the_models_that_check_them(document):
    chat = document["components"]["schemas"]["ChatFields"]

    assert chat["properties"].keys() == ChatFields.model_fields.keys()
    assert chat["required"] == ["messages"]
    assert chat["properties"]["n"]["anyOf"][0]["minimum"] == 1


def test_every_example_gets_the_reply_that_is_described(server, document):
    key, code = server.add_key(lender=True), server.cli("invite", "add").stdout.strip()

    for method, path, operation in operations(document):
        body = example_of(operation) | {"code": code} if path == "/join" else example_of(operation)
        response = server.request(method, path, json=body, key=key)
        assert response.ok or path == "/v1/stream", path
        check_response(response, operation, document)


@pytest.mark.parametrize("probe", PROBES)
def test_each_route_refuses_what_it_should_and_as_described(server, document, probe):
    prefix, changes = PROBES[probe]
    column = list(PROBES).index(probe)
    expected = {(path, row[column]) for row, paths in STATUSES.items() for path in paths.split()}
    seen = set()

    for method, path, operation in operations(document):
        response = server.request(
            method, prefix + path, **{"json": example_of(operation)} | changes
        )
        check_response(response, operation, document)
        seen.add((path, response.status_code))

    assert seen == expected
