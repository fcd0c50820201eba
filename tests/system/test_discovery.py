"""What clients ask before they generate. None of it needs a key, even where generating does."""

import pytest

from tests.support.clients import begin, generate
from tests.support.engine import tokenizer
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("discovery")
engine, server = shared_server(
    {"context": 6000}, auth_required=True, max_new_tokens=900, token_counts_per_minute=150
)

PREFIXES = ["", "/api", "/openai", "/test-model", "/test-model/api", "/api/test-model"]
ANSWERS = {
    "/v1/model": {"result": "test-model"},
    "/v1/info/version": {"result": "1.2.5"},
    "/extra/version": {"result": "KoboldCpp", "version": "1.76"},
    "/v1/config/max_context_length": {"value": 6000},
    "/extra/true_max_context_length": {"value": 6000},
    "/v1/config/max_length": {"value": 900},
    "/v1/internal/model/info": {"model_name": "test-model"},
    "/v1/models/test-model": {"id": "test-model", "max_model_len": 6000},
}
TEXT = "When does the ferry leave?"
IDS = tokenizer.encode(TEXT)
COUNTS = {
    "/extra/tokencount": ("prompt", {"value": len(IDS), "ids": IDS}),
    "/api/extra/tokencount": ("prompt", {"value": len(IDS), "ids": IDS}),
    "/tokenize": ("prompt", {"count": len(IDS), "tokens": IDS}),
    "/v1/internal/encode": ("text", {"length": len(IDS), "tokens": IDS}),
    "/v1/token/encode": ("text", {"length": len(IDS), "tokens": IDS}),
    "/v1/token-count": ("prompt", {"results": [{"tokens": len(IDS)}]}),
}


def count(server, text, **options):
    return server.post("/api/extra/tokencount", {"prompt": text}, **options)


@pytest.mark.parametrize("prefix", PREFIXES)
def test_discovery_answers_at_every_natural_url(server, prefix):
    for route, expected in ANSWERS.items():
        assert server.get(prefix + route).json().items() >= expected.items(), route
    for route in ("/v1/models", "/models", "/v1/model/list"):
        assert [it["id"] for it in server.get(prefix + route).json()["data"]] == ["test-model"]
    assert generate(server, prefix=prefix).status == 401


@pytest.mark.parametrize("prefix", PREFIXES)
def test_token_counts_are_the_engines_own_in_each_clients_shape(server, prefix):
    for route, (field, expected) in COUNTS.items():
        assert server.post(prefix + route, {field: TEXT}).json() == expected, route


def test_a_long_chat_is_counted_by_the_engine_only_once(server, engine):
    messages = [f"Message number {number}." for number in range(100)]

    for _ in range(3):  # 300 calls, though the limit is 150: cached ones are free
        counts = [count(server, text, ip="10.0.2.1").json()["value"] for text in messages]
        assert counts == [tokenizer.count(text) for text in messages]

    assert len(engine.tokenizer_calls) == 100


def test_new_texts_are_limited_for_each_address(server):
    statuses = [count(server, f"New {n}", ip="10.0.2.2").status_code for n in range(151)]

    assert statuses == [200] * 150 + [429]
    assert count(server, "Another", ip="10.0.2.3").ok


def test_an_empty_text_counts_as_nothing_and_a_missing_one_is_named(server):
    missing = server.post("/api/extra/tokencount", {})

    assert count(server, "").json() == {"value": 0, "ids": []}
    assert (missing.status_code, missing.json()["error"]["param"]) == (400, "prompt")


def test_counting_goes_on_while_the_callers_generations_are_at_their_limit(make_server, engine):
    server = make_server(engine, simultaneous_requests_per_ip=1, concurrent_gens=1)
    gate = engine.hold()
    with begin(server):
        gate.wait()

        assert generate(server).status == 429
        assert count(server, TEXT).json()["ids"] == IDS
