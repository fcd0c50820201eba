"""What is found out about each engine from its URL, however it lists and names its models."""

import pytest

from tests.support.clients import generate, wait_until
from tests.support.engine import faults, tokenizer, words

TEXT = "When does the ferry leave?"


def contexts(server):
    """In the order listed."""
    return [(it["id"], it.get("max_model_len")) for it in server.get("/v1/models").json()["data"]]


def token_ids(server):
    return server.post("/api/extra/tokencount", {"prompt": TEXT}).json()["ids"]


def calls_to(engine, route):
    return [request for request in engine.requests if request.route.endswith(route)]


def with_routes(engine, routes):
    """As behind a gateway: each route gets this answer, or is gone if that is None."""
    for route, answer in routes.items():
        engine.routes.pop(route, None)
        if answer is not None:
            engine.routes[route] = lambda *_, answer=answer: answer
    return engine


@pytest.mark.parametrize(
    ("flavour", "quirks", "model", "slots"),
    [
        ("sglang", {}, "test-model", 7),
        ("tabbyapi", {"folders": ["old", "older"]}, "test-model", 7),
        ("koboldcpp", {}, "koboldcpp/test-model", 1),
        ("koboldcpp", {"is_old": True}, "koboldcpp/test-model", 1),
        ("llamacpp", {"shared_pool": True, "has_metrics": False}, "test-model", 7),
    ],
)
def test_an_engine_gives_its_model_context_slots_and_tokenizer(
    make_server, make_engine, flavour, quirks, model, slots
):
    engine = make_engine(flavour, context=600, slots=7, api_key="secret", quirks=quirks)
    server = make_server(engine.entry(mode=None))

    assert f"is up: {model} on {flavour}, {slots} at a time" in server.log()
    assert contexts(server) == [(model, 600)]
    assert token_ids(server) == tokenizer.encode(TEXT)
    too_long = generate(server, "chat", "rain " * 600)
    assert too_long.body["error"]["code"] == "context_length_exceeded"
    assert engine.generations == []
    assert generate(server, "chat", "rain " * 570).text == words(5)  # by an estimate, too long
    assert calls_to(engine, "/health") == []  # SGLang's generates


def test_sglangs_thousands_of_slots_are_not_believed(make_server, make_engine):
    server = make_server(make_engine("sglang", slots=4096).entry(mode=None))

    assert "on sglang, 16 at a time" in server.log()


def test_tabbyapi_is_waited_for_until_it_has_a_model(make_server, make_engine):
    engine = make_engine("tabbyapi", quirks={"folders": ["old"], "is_loaded": False})
    server = make_server(engine.entry(mode=None), wait="port", probe_interval=0.1)
    server.wait_for_log("No models are currently loaded")

    engine.quirks.is_loaded = True

    server.wait_for_log("is up: test-model on tabbyapi")


def test_an_embedding_model_is_neither_the_default_nor_listed_first(make_server, make_engine):
    models = {"bge": {"capabilities": ["embedding"]}, "tiny": {}}
    engines = [
        make_engine("sglang", model="e5", slots=64, quirks={"is_generation": False}),
        make_engine("hosted", model="text-embedding-3"),
        make_engine("ollama", quirks={"models": models}),
    ]
    server = make_server(*(engine.entry(mode=None) for engine in engines))
    wait_until(lambda: len(contexts(server)) == 4)

    assert contexts(server)[0][0] == "tiny:latest"
    assert generate(server, "chat").text == words(5)
    assert [len(engine.generations) for engine in engines] == [0, 0, 1]
    assert not any(calls_to(engine, "/embeddings") for engine in engines)


def test_a_lora_has_the_context_of_its_model_and_both_come_before_an_embedder(
    make_server, make_engine
):
    quirks = {"loras": ["pirate"], "embedding_model": "nomic-embed"}
    engine = make_engine("vllm", context=4096, length=3, quirks=quirks)
    server = make_server(engine.entry(mode=None), max_new_tokens=8000)

    assert contexts(server) == [("test-model", 4096), ("pirate", 4096), ("nomic-embed", 512)]
    assert generate(server, "chat", model="pirate", max_tokens=None).text == words(3)
    assert generate(server, "chat").text == words(3)
    assert [it.body["model"] for it in engine.generations] == ["pirate", "test-model"]


@pytest.mark.parametrize("mode", [None, "openai"])
def test_latest_is_optional_and_a_configured_mode_stays(make_server, make_engine, mode):
    engine = make_engine("ollama", quirks={"models": {"alpha:8b": {}, "beta:latest": {}}})
    server = make_server(engine.entry(mode=mode))

    for name in ("beta", "beta:latest", "alpha:8b"):
        assert generate(server, "chat", model=name).text == words(5)
    assert generate(server, prefix="/beta/api").text == words(5)

    asked = [it.body["model"] for it in engine.generations]
    assert asked == ["beta:latest", "beta:latest", "alpha:8b", "beta:latest"]
    assert engine.generations[0].request.route == ("/v1/chat/completions" if mode else "/api/chat")


@pytest.mark.parametrize("owner", ["ollama", ""])
def test_a_gateways_word_does_not_make_it_ollama(make_server, make_engine, owner):
    listed = {"data": [{"id": "test-model", "owned_by": owner}]}
    routes = {("GET", "/v1/models"): listed}
    server = make_server(with_routes(make_engine("hosted"), routes).entry(mode=None))

    assert "is up: test-model on openai" in server.log()
    assert generate(server, "chat").text == words(5)


@pytest.mark.parametrize("flavour", ["vllm", "llamacpp", "sglang", "tabbyapi", "koboldcpp"])
def test_an_engine_with_none_of_its_optional_routes_is_served(make_server, make_engine, flavour):
    engine = make_engine(flavour)
    needed = ("/v1/models", "/v1/completions", "/v1/chat/completions")
    with_routes(engine, {route: None for route in engine.routes if route[1] not in needed})
    server = make_server(engine.entry(mode=None))

    assert f"on {flavour}," in server.log()
    assert set(token_ids(server)) == {0}
    for api in ("kobold", "chat"):
        assert generate(server, api, "Everything " * 800).text == words(5)


@pytest.mark.parametrize(
    ("quirks", "model"),
    [
        ({"base_path": "/api/v3"}, None),
        ({"base_path": "/v1beta/openai", "model_list": "array"}, None),
        ({"base_path": "/inference"}, None),
        ({"query": "api-version=1", "needs_user_agent": True}, None),
        ({"model_list": "absent"}, "test-model"),
        ({"model_list": "absent", "base_path": "/v3", "query": "v=1"}, "test-model"),
    ],
    ids=str,
)
def test_a_hosted_api_is_served_at_any_base_url_with_any_list(
    make_server, make_engine, quirks, model
):
    engine = make_engine("hosted", api_key="secret", quirks=quirks)
    server = make_server(engine.entry(mode=None, model=model))

    assert contexts(server) == [("test-model", None)]
    assert engine.generations == []
    assert [generate(server, api).text for api in ("chat", "kobold")] == [words(5)] * 2
    assert all(it.headers["user-agent"].startswith("llm-server/") for it in engine.requests)


def test_with_no_list_and_no_model_the_log_says_what_to_set(make_server, make_engine):
    engine = make_engine("hosted", quirks={"model_list": "absent"})

    make_server(engine.entry(mode=None), wait="port").wait_for_log("set `model`")


def test_a_model_that_the_engine_does_not_list_draws_advice(make_server, make_engine):
    server = make_server(make_engine("hosted").entry(model="my-name"))
    advice = "does not list the model my-name, only test-model. To publish one of those as my-name"
    admin = server.add_key(admin=True)

    assert f"{advice}, use serve_as" in server.log()
    assert generate(server, "chat").status == 503
    wait_until(lambda: advice in server.get("/admin/api/backends", key=admin).text)


def test_a_hosted_api_gets_max_completion_tokens_once_it_has_asked(make_server, make_engine):
    engine = make_engine("hosted", quirks={"refused_fields": ["max_tokens"]})
    server = make_server(engine)

    assert [generate(server, "chat").text for _ in range(2)] == [words(5)] * 2

    assert [it.status for it in calls_to(engine, "/chat/completions")] == [400, 200, 200]
    assert engine.last.body["max_completion_tokens"] == 5


def wait_for_probes(engine, count):
    engine.reset()
    wait_until(lambda: len(calls_to(engine, "/models")) >= count, timeout=30)


def test_a_hosted_api_is_probed_rarely(make_server, make_engine):
    hosted, own = make_engine("hosted"), make_engine("vllm", model="own")
    server = make_server(hosted, own, probe_interval=0.2)
    wait_until(lambda: server.log().count("is up") == 2)
    hosted.reset()

    wait_for_probes(own, 4)

    assert hosted.requests == []


def test_workers_leave_a_hosted_apis_probe_to_the_first_and_share_its_result(
    make_server, make_engine
):
    hosted, own = make_engine("hosted", api_key="secret"), make_engine("vllm", model="own")
    server = make_server(hosted, own, workers=2, probe_interval=0.01)
    redis = server.redis()
    (key,) = wait_until(lambda: redis.keys("llm:shared:probe:*"))
    found, turn = wait_until(lambda: redis.get(key)), key.replace("shared", "throttle")

    def all_list(model):
        return server.on_each_worker_alone(lambda: model in dict(contexts(server)))

    redis.set(turn, 1)  # as if a third process were probing
    wait_for_probes(own, 6)
    wait_until(lambda: not redis.exists(key))
    hosted.reset()
    wait_for_probes(own, 24)  # both have fallen due by now
    redis.set(key, found.replace("test-model", "shared"))
    wait_until(lambda: all_list("shared"))
    assert hosted.requests == []

    redis.delete(key, turn)
    wait_until(lambda: all_list("test-model"))
    assert {it.route for it in hosted.requests} == {"/v1/models"}


def test_a_hosted_apis_retry_after_reaches_the_client(make_server, make_engine):
    engine = make_engine("hosted", api_key="secret")
    server = make_server(engine)
    engine.fail(faults.Status(429, headers={"Retry-After": "17"}), times=1)

    result = generate(server, "chat")

    assert (result.status, result.headers["Retry-After"]) == (503, "17")
