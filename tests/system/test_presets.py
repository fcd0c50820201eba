"""The admin decides on thinking, and publishes presets."""

import pytest

from tests.support.dialects import ask, start

MODELS = {
    "test-model": {
        "aliases": ["big"],
        "defaults": {
            "reasoning_effort": "Low",
            "chat_template_kwargs": {"style": "terse", "cite": False},
        },
        "forced": {"top_k": 7},
    },
    "quick": {"base": "big", "forced": {"reasoning_effort": "none"}, "system_prompt": "Be quick."},
}


@pytest.fixture
def server(make_server, engine):
    return make_server(engine, concurrent_gens=1, models=MODELS)


def test_defaults_hold_where_a_request_says_nothing(server, engine):
    ask(server, "anthropic")
    assert engine.last.body["reasoning_effort"] == "low"
    assert engine.last.body["chat_template_kwargs"].items() >= {("style", "terse"), ("cite", False)}

    ask(server, "chat", chat_template_kwargs={"enable_thinking": False, "style": "long"})
    assert engine.last.body["reasoning_effort"] == "none"
    assert engine.last.body["chat_template_kwargs"]["style"] == "long"


def test_a_preset_is_its_model_with_its_own_settings_on_top(server, engine):
    answer = ask(server, "chat", model="quick", reasoning_effort="high")

    body = engine.last.body
    assert (body["model"], body["top_k"], body["messages"][0]["content"]) == (
        "test-model",
        7,
        "Be quick.",
    )
    assert body["chat_template_kwargs"]["enable_thinking"] is False
    assert answer.whole["model"] == server.row_of(answer)["model"] == "quick"
    assert [model["id"] for model in server.get("/v1/models").json()["data"]] == [
        "test-model",
        "big",
        "quick",
    ]
    assert "The config names" not in server.log()


def test_a_preset_shares_its_models_queue_and_slots(server, engine):
    gate = engine.hold()
    streams = [start(server, "chat-stream", model=name) for name in ("big", "quick")]
    server.wait_queue(queued=1, processing=1)

    assert [model["queued"] for model in server.stats()["models"].values()] == [1, 1]
    gate.release()
    assert [stream.finish().status for stream in streams] == [200, 200]
    assert engine.peak == 1


def test_a_key_can_be_held_to_a_preset(server, engine):
    key = server.add_key(models="quick")

    assert ask(server, "chat", key=key, model="big").status == 403
    assert ask(server, "chat", key=key, model="gpt-4o").whole["model"] == "quick"


def test_a_preset_of_a_preset_is_a_mistake(server):
    server.edit_config(models=MODELS | {"quicker": {"base": "quick"}})

    assert "quick is a preset" in server.cli("config", "check", check=False).stderr
