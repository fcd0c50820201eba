"""Which model a URL or a body leads to."""

import contextlib

import pytest

from tests.support.clients import APIS, OPENAI_APIS, generate, wait_until
from tests.support.engine import Engine
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("routing")

SLOTS = {"small": 1, "big": 8, "openai/gpt-oss-20b": 2, "gpt-oss-20b": 2, "/srv/m.gguf": 1}
PREFIXES = ["/{}", "/{}/api", "/api/{}", "/{}/openai", "/openai/{}", "//{}//api/", "/key/k/{}"]


@pytest.fixture(scope="module")
def engines():
    """Each replies with its model's name."""
    with contextlib.ExitStack() as stack:
        engines = {name: stack.enter_context(Engine(model=name)) for name in [*SLOTS, "asleep"]}
        for name, engine in engines.items():
            engine.reply(name)
        yield engines


@pytest.fixture(scope="module")
def server(engines):
    entries = [it.entry(concurrent_gens=SLOTS.get(name, 1)) for name, it in engines.items()]
    with serving(*entries, models={"small": {"aliases": ["tiny"]}}, probe_interval=1) as server:
        wait_until(lambda: len(server.get("/v1/models").json()["data"]) == len(engines) + 1)
        engines["asleep"].stop()
        wait_until(lambda: server.get("/asleep/v1/model").status_code == 503)
        yield server


@pytest.mark.parametrize("api", APIS)
def test_a_url_with_no_model_leads_to_the_one_with_most_slots(server, api):
    for prefix in ("", "/api", "/openai", "/api/", "/openai/api", "/key/k", "/key/k/api"):
        assert generate(server, api, prefix=prefix).text == "big", prefix


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("model", ["small", "openai/gpt-oss-20b", "/srv/m.gguf"])
def test_the_model_in_the_url_is_used_whatever_the_body_says(server, api, model):
    for prefix in PREFIXES:
        assert generate(server, api, prefix=prefix.format(model), model="big").text == model, prefix


def test_a_prefix_is_read_as_a_model_before_it_is_read_as_openai(server):
    assert generate(server, prefix="/openai/gpt-oss-20b").text == "openai/gpt-oss-20b"
    assert generate(server, prefix="/gpt-oss-20b/openai").text == "gpt-oss-20b"
    assert server.openai().models.retrieve("openai/gpt-oss-20b").id == "openai/gpt-oss-20b"


@pytest.mark.parametrize("api", APIS)
def test_the_body_can_name_a_model_or_its_alias(server, api):
    assert generate(server, api, model="small").text == "small"
    assert generate(server, api, model="tiny").text == "small"
    assert generate(server, api, prefix="/tiny").text == "small"


@pytest.mark.parametrize("api", APIS)
def test_an_unknown_model_in_the_url_is_an_error_that_lists_the_known_ones(server, api):
    result = generate(server, api, prefix="/nonesuch/api")

    assert result.status == (101 if api == "websocket" else 404)
    assert all(name in result.shown for name in SLOTS)


@pytest.mark.parametrize("api", APIS)
def test_an_unknown_model_in_the_body_means_the_default_only_for_openai(server, api):
    result = generate(server, api, model="gpt-4")

    assert result.text == "big" if api in OPENAI_APIS else "Unknown model" in result.shown


@pytest.mark.parametrize("api", APIS)
def test_a_model_that_is_down_is_never_replaced_by_another(server, api):
    for way in ({"prefix": "/asleep"}, {"model": "asleep"}):
        result = generate(server, api, **way)

        assert result.status == (101 if api == "websocket" else 503)
        assert "The model asleep is not available" in result.shown


def test_discovery_follows_the_model_in_the_url(server, engines):
    def listed(prefix):
        return [model["id"] for model in server.get(f"{prefix}/v1/models").json()["data"]]

    assert listed("/openai")[0] == "big"
    assert set(listed("/openai")) == {*SLOTS, "tiny"}
    assert listed("/small") == ["small", "tiny"]
    assert server.get("/small/api/v1/model").json()["result"] == "small"
    assert server.post("/small/api/extra/tokencount", {"prompt": "Hi"}).ok
    assert [name for name, it in engines.items() if it.tokenizer_calls] == ["small"]
    for route in ("/v1/model", "/v1/models", "/extra/true_max_context_length"):
        assert server.get(f"/nonesuch{route}").status_code == 404
        assert server.get(f"/asleep{route}").status_code == 503


def test_slashes_are_collapsed_without_a_redirect(server):
    for path in ("//api//v1///model", "/api/v1/model/", "/api/api/v1/model"):
        assert server.get(path).json()["result"] == "big"
    assert generate(server, "chat", path="/openai/v1/v1/chat/completions/").text == "big"


@pytest.mark.parametrize("path", ["/api/v1/model", "/small/v1/chat/completions", "/sdapi/v1/x"])
def test_a_browser_may_call_from_any_page(server, path):
    asked = {"Origin": "http://127.0.0.1:1", "Access-Control-Request-Headers": "authorization,x-a"}

    preflight = server.request("OPTIONS", path, headers=asked)

    assert preflight.status_code == 204
    assert preflight.headers["Access-Control-Allow-Origin"] == "*"
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization, x-a"
    assert "POST" in preflight.headers["Access-Control-Allow-Methods"]
    assert server.get(path).headers["Access-Control-Allow-Origin"] == "*"  # errors too


def test_default_model_overrides_the_choice_by_slots(make_server, engines):
    server = make_server(engines["big"], engines["small"], default_model="small")

    wait_until(lambda: len(server.get("/v1/models").json()["data"]) == 2)
    assert generate(server).text == server.get("/v1/models").json()["data"][0]["id"] == "small"
