"""`/openapi.json` says what the server does."""

import re
from unittest.mock import Mock

import pytest

from llm_server.app import create_app
from llm_server.routes.openai.chat import ChatFields
from tests.support.engine import Engine
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("openapi")

TYPES = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    dict: {"object"},
    list: {"array"},
    type(None): {"null"},
}


@pytest.fixture(scope="module")
def server():
    with (
        Engine() as engine,
        serving(engine, blocked_addresses=["192.0.2.1"]) as it,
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


def check(value, schema, document):
    """Stricter than JSON Schema: a field that the schema does not name is a mistake."""
    if reference := schema.get("$ref"):
        schema = document["components"]["schemas"][reference.rpartition("/")[2]]
    kinds = schema.get("type") or [form["type"] for form in schema["anyOf"]]
    assert TYPES[type(value)] & ({kinds} if isinstance(kinds, str) else set(kinds)), (value, schema)
    if isinstance(value, list):
        for item in value:
            check(item, schema["items"], document)
    elif isinstance(value, dict) and schema.keys() & {"properties", "additionalProperties"}:
        assert value.keys() >= set(schema.get("required", ()))
        for name, item in value.items():
            check(item, schema.get("additionalProperties") or schema["properties"][name], document)


def check_response(response, operation, document):
    content = operation["responses"][str(response.status_code)]["content"]
    kind = response.headers["Content-Type"].partition(";")[0]
    body = response.json() if kind == "application/json" else response.text
    events = [{"data": data} for data in re.findall(r"(?m)^data: (.*)", response.text)]
    for value in events if kind == "text/event-stream" else [body]:
        check(value, content[kind]["schema"], document)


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
    key = server.add_key()

    for method, path, operation in operations(document):
        response = server.request(method, path, json=example_of(operation), key=key)
        assert response.ok or path == "/v1/stream", path
        check_response(response, operation, document)


@pytest.mark.parametrize(
    ("prefix", "changes", "status"),
    [("", {"json": []}, 400), ("", {}, 401), ("", {"ip": "192.0.2.1"}, 403), ("/unknown", {}, 404)],
)
def test_every_refusal_is_described(server, document, prefix, changes, status):
    seen = set()

    for method, path, operation in operations(document):
        response = server.request(
            method, prefix + path, **{"json": example_of(operation)} | changes
        )
        check_response(response, operation, document)
        seen.add(response.status_code)

    assert status in seen
