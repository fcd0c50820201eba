"""Edits to the config while the server runs."""

from tests.support.clients import begin, generate, wait_until
from tests.support.engine import words


def edit(server, **keys):
    before = server.log().count("Applied the new config")
    server.edit_config(**keys)
    workers = server.config["workers"]
    wait_until(lambda: server.log().count("Applied the new config") == before + workers)


def test_an_edit_and_then_a_broken_file_drop_no_request(make_server, engine):
    server = make_server(engine, concurrent_gens=2, workers=2)
    gate = engine.hold(after=2)
    calls = [begin(server, api) for api in ("chat-stream", "websocket")]
    gate.wait(2)
    calls.append(begin(server))
    server.wait_queue(queued=1)

    edit(server, max_new_tokens=3, blocked_addresses=["10.0.2.1"])
    server.config_path.write_text("max_new_tokens: [4")
    wait_until(lambda: server.log().count("Keeping the old config") == 2)
    gate.release()

    assert [(call.finish().text, call.result.complete) for call in calls] == [(words(5), True)] * 3
    assert server.on_each_worker_alone(lambda: generate(server).text == words(3))
    assert server.on_each_worker_alone(lambda: generate(server, ip="10.0.2.1").status == 403)


def test_more_slots_start_those_who_wait(make_server, engine):
    server = make_server(engine, concurrent_gens=1)
    gate = engine.hold()
    calls = [begin(server) for _ in range(3)]
    server.wait_queue(queued=2)

    edit(server, cluster=[engine.entry(concurrent_gens=3)])

    gate.wait(3)
    gate.release()
    assert [call.finish().text for call in calls] == [words(5)] * 3


def test_a_removed_backend_finishes_its_reply_and_gets_no_more(make_server, make_engine):
    old, new = make_engine(), make_engine()
    server = make_server(old, concurrent_gens=1)
    gate = old.hold(after=2)
    running = begin(server, "kobold-sse", "running")
    gate.wait()
    waiting = begin(server, prompt="waiting")
    server.wait_queue(queued=1)

    edit(server, cluster=[new])

    assert waiting.finish().shown == generate(server, prompt="later").shown == words(5)
    gate.release()
    assert running.finish().text == words(5)
    assert (old.prompts, new.prompts) == (["running"], ["waiting", "later"])
    server.wait_idle()


def test_a_model_has_its_aliases_samplers_and_system_prompt(make_server, make_engine):
    engine, other = make_engine(model="org/model"), make_engine(model="other")
    server = make_server(engine, other, default_model="other")
    its = {
        "aliases": ["big"],
        "defaults": {"temperature": 0.3, "top_k": 7},
        "forced": {"rep_pen": 1.2},
        "system_prompt": "Be kind.",
    }
    edit(server, models={"org/model": its})
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]

    generate(server, prompt="Once", prefix="/big/api", temperature=0.9, rep_pen=1.5)
    generate(server, "chat", model="big", messages=messages)
    generate(server, prompt="Once")

    raw, chat = (generation.body for generation in engine.generations)
    assert (raw["temperature"], raw["top_k"], raw["repetition_penalty"]) == (0.9, 7, 1.2)
    assert (chat["temperature"], chat["repetition_penalty"]) == (0.3, 1.2)
    assert raw["prompt"] == "Be kind.\n\nOnce"
    assert [it["content"] for it in chat["messages"]] == ["Be kind.\n\nBe brief.", "Hi"]
    assert (other.last.prompt, other.last.body.get("top_k")) == ("Once", None)


def test_a_model_name_that_no_backend_serves_is_pointed_out(make_server, engine):
    server = make_server(engine, default_model="tset-model")

    assert "names the model tset-model, but the backends serve: test-model" in server.log()
