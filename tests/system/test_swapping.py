"""Engines that hold one model at a time load as seldom as they can."""

import pytest

from tests.support.clients import STREAMING_APIS, begin, generate, wait_until
from tests.support.engine import tokenizer, words
from tests.support.engine.flavours.llamacpp import LlamaCpp

MODELS = ("a:1", "b:1", "c:1")
A, B, C = MODELS
CONFIG = {"simultaneous_requests_per_ip": 8, "probe_interval": 0.1}


@pytest.fixture
def make_swapper(make_engine):
    """Returns the engine and its entry. "told" is one that only the config shows to swap."""

    def make(kind, room=1, load_delay=0.0):
        if kind == "router":
            quirks = {"models": dict.fromkeys(MODELS, 512), "models_max": room}
        else:
            quirks = {"models": {name: {} for name in MODELS}, "max_loaded": room}
        flavour = "llamacpp" if kind == "router" else "ollama"
        engine = make_engine(flavour, context=512, quirks=quirks | {"load_delay": load_delay})
        keys = {"mode": "openai", "swaps_models": True} if kind == "told" else {"mode": None}
        return engine, engine.entry(concurrent_gens=4, **keys)

    return make


def wait_for_probes(engine, route):
    """The second to begin from now shows that the first has ended."""
    seen = len(engine.requests)
    wait_until(lambda: sum(it.route == route for it in engine.requests[seen:]) >= 2)


@pytest.mark.parametrize(
    ("kind", "workers"), [("ollama", 1), ("router", 1), ("told", 1), ("ollama", 2), ("router", 2)]
)
def test_a_b_a_b_a_c_takes_three_loads(make_server, make_swapper, kind, workers):
    engine, entry = make_swapper(kind, load_delay=0.1)
    server = make_server(entry, workers=workers, **CONFIG)
    gate, calls, pids = engine.hold(), [], server.worker_pids()
    for model in (A, B, A, B, A, C):
        with server.only_worker(pids[len(calls) // 2 % workers], pids):
            calls.append(begin(server, "chat", model=model))
            wait_until(lambda: server.redis().hlen("llm:tickets") == len(calls))
    gate.wait(3)
    assert engine.loads == [A]

    gate.release()

    assert [call.finish().text for call in calls] == [words(5)] * 6
    assert engine.loads == [A, B, C]
    assert [it.outcome for it in engine.generations] == ["finished"] * 6


@pytest.mark.parametrize("kind", ["ollama", "router", "told"])
def test_a_backend_that_has_the_model_loaded_is_preferred(make_server, make_swapper, kind):
    engines, entries = zip(make_swapper(kind), make_swapper(kind), strict=True)
    server = make_server(*entries, **CONFIG)
    wait_until(lambda: server.log().count("is up") == 2)
    gates = [engine.hold(when="first") for engine in engines]
    firsts = [begin(server, prompt="first", model=model) for model in (A, B)]
    for gate in gates:
        gate.wait()
    for gate in gates:
        gate.release()
    assert [call.finish().status for call in firsts] == [200, 200]

    for number, model in enumerate((A, A, B, A, B, B, B, A)):
        assert generate(server, prompt=f"Story {number}", model=model).status == 200

    assert sorted(engine.loads for engine in engines) == [[A], [B]]


def test_what_was_loaded_before_we_started_is_preferred_too(make_server, make_swapper):
    engines, entries = zip(make_swapper("ollama"), make_swapper("ollama"), strict=True)
    load = {"path": "/api/generate", "stream": False, "options": {"num_predict": 1}}
    assert generate(engines[1], model=B, **load).status == 200
    server = make_server(*entries, **CONFIG)
    wait_until(lambda: server.log().count("is up") == 2)
    wait_until(lambda: '"current"' in str(server.redis().hvals("llm:backends")))

    assert generate(server, model=B).status == 200

    assert [engine.loads for engine in engines] == [[], [B]]


@pytest.mark.parametrize(
    ("kind", "apis"),
    [("ollama", STREAMING_APIS), ("router", ["websocket"]), ("told", ["websocket"])],
)
def test_loading_is_no_timeout_and_streams_hear_keep_alives(make_server, make_swapper, kind, apis):
    engine, entry = make_swapper(kind, load_delay=600)
    server = make_server(entry, first_token_timeout=0.3, **CONFIG)
    calls = [begin(server, api, model=A) for api in apis]

    for call in calls:
        call.read_comment()
        assert call.read_comment() is not None  # a second or more after the first
        assert not call.result.text
    engine.memory.residents[A].ready_at = 0

    assert [call.finish().text for call in calls] == [words(5)] * len(calls)
    assert engine.loads == [A]
    assert "sent no token" not in server.log()


def test_a_loaded_model_that_says_nothing_is_a_timeout(make_server, make_swapper):
    engine, entry = make_swapper("ollama")
    server = make_server(entry, first_token_timeout=0.3, lease_timeout=2, **CONFIG)
    assert generate(server, model=A).status == 200
    engine.hold()

    def times_out():
        """Until the server has seen the model loaded, it allows for a load."""
        with begin(server, model=A, timeout=1) as call:
            try:
                return call.finish().status == 503
            except TimeoutError:
                return False

    wait_until(times_out)
    assert "sent no token for 0.3 s" in server.log()


@pytest.mark.parametrize(("kind", "route"), [("ollama", "/api/ps"), ("router", "/v1/models")])
def test_probes_and_token_counts_load_nothing(make_server, make_swapper, kind, route):
    engine, entry = make_swapper(kind)
    server = make_server(entry, **CONFIG)
    wait_for_probes(engine, route)
    assert engine.loads == []
    gate = engine.hold(after=2)
    running = begin(server, model=A)
    gate.wait()
    wait_for_probes(engine, route)

    counts = {
        model: server.post(f"/{model}/api/extra/tokencount", {"prompt": "Hi there"}).json()["ids"]
        for model in MODELS
    }
    to_be_cut = begin(server, prompt="It rained. " * 2000, model=B)
    server.wait_queue(queued=1)
    wait_for_probes(engine, route)

    assert engine.loads == [A]
    assert set(counts[B]) == set(counts[C]) == {0}
    assert (counts[A] == tokenizer.encode("Hi there")) == (kind == "router")
    gate.release()
    assert [running.finish().text, to_be_cut.finish().text] == [words(5)] * 2


def test_an_engine_that_is_said_to_swap_is_asked_only_about_its_last_model(
    make_server, make_engine
):
    engine = make_engine("vllm", model=A, quirks={"loras": [B]})
    server = make_server(engine.entry(swaps_models=True), lease_timeout=2, **CONFIG)

    def count(model):
        return server.post(f"/{model}/api/extra/tokencount", {"prompt": "Hi there"}).json()["ids"]

    assert set(count(A)) == {0}
    assert [it.route for it in engine.requests if it.method == "POST"] == []

    assert generate(server, model=A).status == 200
    wait_until(lambda: count(A) == tokenizer.encode("Hi there"))

    assert set(count(B)) == {0}
    assert {it.body["model"] for it in engine.requests if it.method == "POST"} == {A}


@pytest.mark.parametrize("kind", ["ollama", "router"])
def test_models_that_are_loaded_together_run_together(make_server, make_swapper, kind):
    engine, entry = make_swapper(kind, room=2)
    server = make_server(entry, **CONFIG)
    assert [generate(server, model=model).status for model in (A, B)] == [200, 200]
    gate = engine.hold()

    calls = [begin(server, model=model) for model in (A, B)]
    gate.wait(2)
    calls.append(begin(server, model=C))
    server.wait_queue(queued=1, processing=2)
    gate.release()

    assert [call.finish().text for call in calls] == [words(5)] * 3
    assert engine.loads == [A, B, C]


def test_a_router_with_room_for_all_its_models_keeps_none_waiting(make_server, make_swapper):
    engine, entry = make_swapper("router", room=3)
    server = make_server(entry, **CONFIG)
    gate = engine.hold()

    calls = [begin(server, model=model) for model in MODELS]
    gate.wait(3)
    gate.release()

    assert [call.finish().text for call in calls] == [words(5)] * 3


def test_a_model_that_a_router_is_unloading_is_no_outage(make_server, make_swapper, monkeypatch):
    """The router still lists it as loaded, but can no longer reach it."""

    def unreachable(flavour, *_):
        raise flavour.refusal(500, "proxy error: Could not establish connection")

    monkeypatch.setattr(LlamaCpp, "props", unreachable)
    engine, entry = make_swapper("router")
    server = make_server(entry, **CONFIG)
    assert generate(server, model=A).status == 200

    for _ in range(2):
        wait_for_probes(engine, "/v1/models")

    assert any(it.status == 500 for it in engine.requests)
    assert "Waiting for" not in server.log()
