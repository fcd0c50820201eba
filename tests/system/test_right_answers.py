"""With nothing set, a count is the engine's, and an answer is the asked model's."""

import json

import pytest

from tests.support.clients import generate, row_of
from tests.support.fleet import Admin
from tests.support.oddities import shared_fleet

pytestmark = pytest.mark.xdist_group("right_answers")

engines, server = shared_fleet(
    {"org/small-8b": {"context": 16_000}, "org/large": {}},
    default_model="org/small-8b",
    tiers={"one": {"models": ["org/large"]}},
)

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "stream": False}
ROUTES = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/api/chat": CHAT,
}


@pytest.mark.parametrize(("reported", "charged"), [(540, 540), (9000, 9000), (10**9, 16_000)])
def test_our_engines_count_stands_up_to_the_context(server, engines, reported, charged):
    key = server.add_key()
    engines["org/small-8b"].reply("Yes", usage=(reported, 1))

    result = generate(server, "chat", key=key)

    assert result.usage["prompt_tokens"] == row_of(server, result)["prompt_tokens"] == charged
    assert server.get("/api/usage", key=key).json()["used"]["tokens_today"] == charged + 1


@pytest.mark.parametrize("path", ROUTES)
def test_a_misspelt_model_is_a_404_with_the_names(server, engines, path):
    refused = server.post(path, ROUTES[path] | {"model": "org/smal-8b"})

    assert refused.status_code == 404
    assert all(name in refused.text and not engines[name].generations for name in engines)


@pytest.mark.parametrize("name", ["gpt-4o", "claude-sonnet-4-5", "o3-mini", "openai/gpt-5"])
def test_a_vendors_stock_name_means_the_default(server, engines, name):
    assert generate(server, "chat", model=name).status == 200
    assert engines["org/small-8b"].generations


def test_an_open_model_of_a_vendors_is_no_stock_name(server):
    assert generate(server, "chat", model="openai/gpt-oss-20b").status == 404


def test_any_name_means_a_callers_only_model(server, engines):
    assert generate(server, "chat", model="any", key=server.add_key(tier="one")).status == 200
    assert engines["org/large"].generations


def test_transformers_by_its_url_is_told_to_sample(make_server, make_engine):
    engine = make_engine("transformers")
    server = make_server(engine.entry(mode=None))

    for temperature in (1, 0):
        generate(server, temperature=temperature)

    warm, greedy = (it.body.get("generation_config") for it in engine.generations)
    assert (json.loads(warm), greedy) == ({"do_sample": True}, None)


def test_a_hosted_api_publishes_nothing_until_a_model_is_named(make_server, make_engine):
    hosted = make_engine("hosted", model="theirs", api_key="k" * 20, quirks={"more_models": 59})
    server = make_server(make_engine(), hosted.entry(name="hosted"))
    admin = Admin(server)

    server.wait_for_log("lists 60 models, and publishes none until `model` names one")
    assert "publishes none" in admin.backend("hosted")["notice"]
    assert [it["id"] for it in server.get("/v1/models").json()["data"]] == ["test-model"]
    assert generate(server, prefix="/theirs").status == 404

    server.edit_config(cluster=[hosted.entry(name="hosted", model="theirs")])
    admin.wait_for("hosted", notice=None)
    assert generate(server, prefix="/theirs").status == 200


def test_a_lent_model_that_is_away_is_not_answered_by_our_only_model(make_server, engine):
    server = make_server(engine)
    server.cli("token", "add", "--lender", "--models", "lent-model")

    assert generate(server, "chat", model="lent-model").status == 404
    assert generate(server, "chat", model="any").status == 200
