"""Nobody waits a whole reply behind a hog: slots are kept free, and replies make way."""

import contextlib
from typing import NamedTuple

import pytest

from tests.support.clients import APIS, SSE_APIS, begin, generate, wait_until
from tests.support.engine import Engine, tokenizer, words
from tests.support.fleet import Admin, texts, wait_a_keep_alive
from tests.support.server import Server

pytestmark = pytest.mark.xdist_group("pausing")

HOG, MEMBER = "10.0.2.1", "10.0.2.2"
DELICATE = {
    "seed": {"seed": 7},
    "schema": {"response_format": {"type": "json_object"}},
    "grammar": {"grammar": 'root ::= "yes"'},
    "choices": {"n": 2},
}


class Model(NamedTuple):
    """Each test has its own, since a model remembers who has been active."""

    server: Server
    engine: Engine

    def begin(self, *args, **options):
        return begin(self.server, *args, model=self.engine.model, **options)

    def generate(self, *args, **options):
        return self.begin(*args, **options).finish()

    def begin_in_order(self, gate, requests):
        """Each is (api, prompt, options), and has reached the gate before the next is sent."""
        calls = []
        for api, prompt, options in requests:
            calls.append(self.begin(api, prompt, **options))
            gate.wait(len(calls))
        return calls

    def paused(self):
        return [generation.prompt for generation in self.engine.cancelled]


@contextlib.contextmanager
def serving_models(slots, **config):
    """Yields the admin, whose key has priority 1, and the models by name."""
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(Engine(model=name)) for name in slots]
        entries = [engine.entry(concurrent_gens=slots[engine.model]) for engine in engines]
        server = stack.enter_context(Server(*entries, simultaneous_requests_per_ip=20, **config))
        admin = Admin(server, priority=1)
        server.start()
        yield admin, {engine.model: Model(server, engine) for engine in engines}


@pytest.fixture(scope="module")
def never_pausing():
    with serving_models({"hog": 4, "keys": 4, "single": 1}, preempt_after=0, workers=2) as running:
        yield running


@pytest.fixture(scope="module")
def pausing():
    slots = {"every-api": len(APIS), "leaving": len(APIS), "delicate": len(DELICATE) + 1}
    with serving_models(slots | {"hog": 3, "single": 1}, preempt_after=0.1, workers=2) as running:
        yield running


@pytest.fixture(scope="module")
def keys(pausing):
    """One round of pauses serves one request of each client, so each urgent one has its own."""
    admin, _ = pausing

    def issue(**fields):
        return admin.call("POST", "/tokens", fields)["token"]

    found = {
        "urgent": [issue(priority=1) for _ in APIS],
        "every-api": issue(max_uses=len(APIS) + 1, daily_tokens=10_000),
        "leaving": issue(max_uses=100),
    }
    admin.server.wait_for_key(found["leaving"])
    return found


def pause_a_story_on_every_api(admin, model, keys):
    """Returns the stories by API, the urgent requests that took their slots, and their gate."""
    engine, key = model.engine, keys[model.engine.model]
    model.server.forget_rows()
    writing, urgent = engine.hold(after=3, times=len(APIS)), engine.hold(when="Urgent")
    stories = {api: model.begin(api, f"A story on {api}:", key=key, max_tokens=9) for api in APIS}
    writing.wait(len(APIS))
    heard = [3] * len(APIS)
    wait_until(lambda: [it["tokens"] for it in admin.call("GET", "/live")["requests"]] == heard)
    others = [
        model.begin(api, "Urgent", key=key) for api, key in zip(APIS, keys["urgent"], strict=True)
    ]
    urgent.wait(len(APIS), timeout=30)
    model.server.wait_queue(queued=len(APIS), processing=len(APIS))
    return stories, others, urgent


def rows_of_stories(server):
    return [row for row in server.rows(2 * len(APIS)) if "story" in row["prompt"]]


def test_a_hog_gets_every_slot_alone_but_not_the_last_while_another_is_about(never_pausing):
    server, engine = model = never_pausing[1]["hog"]

    def hog(running):
        gate = engine.hold(when="hog")
        calls = [model.begin(api, "hog", ip=HOG) for api in APIS]
        server.wait_queue(queued=len(APIS) - running, processing=running)
        gate.wait(running)
        return gate, calls

    gate, calls = hog(running=4)
    gate.release()
    assert texts(calls) == {words(5)}

    model.generate(ip=MEMBER)
    gate, calls = hog(running=3)
    for api in APIS:
        assert model.generate(api, ip=MEMBER).shown == words(5)
    assert gate.held == 3
    gate.release()
    assert texts(calls) == {words(5)}


def test_no_slot_is_kept_for_a_worse_priority(never_pausing):
    admin, model = never_pausing[0], never_pausing[1]["keys"]
    model.generate(ip=MEMBER)
    gate = model.engine.hold()

    calls = [model.begin(key=admin.key) for _ in range(4)]

    gate.wait(4)
    gate.release()
    assert texts(calls) == {words(5)}


def test_with_preempt_after_0_nothing_is_paused(never_pausing):
    admin, model = never_pausing[0], never_pausing[1]["single"]
    gate = model.engine.hold(after=3)
    calls = model.begin_in_order(gate, [("kobold", "A story", {})])

    calls.append(model.begin("websocket", key=admin.key))
    wait_a_keep_alive(calls[-1])

    gate.release()
    assert texts(calls) == {words(5)}
    assert not model.paused()


def test_a_worse_priority_makes_way_on_every_api_and_is_charged_once(pausing, keys):
    admin, key = pausing[0], keys["every-api"]
    server, engine = model = pausing[1]["every-api"]

    stories, others, urgent = pause_a_story_on_every_api(admin, model, keys)
    for api in SSE_APIS:
        while not stories[api].read_comment().startswith("queued position="):
            pass
    wait_a_keep_alive(stories["websocket"])
    urgent.release()

    assert texts(others) == {words(5)}
    tokens = 0
    for api, call in stories.items():
        result = call.finish()
        assert (result.shown, result.complete) == (words(9), True), api
        first, second = [it for it in engine.generations if f"on {api}:" in it.prompt]
        assert (second.prompt, second.body["max_tokens"]) == (first.prompt + words(3), 6)
        tokens += tokenizer.count(first.prompt) + 9
    assert stories["chat"].result.usage["completion_tokens"] == 9
    for row in rows_of_stories(server):
        assert (row["outcome"], row["response"], row["response_tokens"]) == ("served", words(9), 9)
    left = server.get("/api/usage", key=key).json()["remaining"]
    assert left == {"uses": 1, "tokens_today": 10_000 - tokens}
    assert [model.generate("chat", key=key).status for _ in range(2)] == [200, 403]
    assert f'pauses_total{{model="every-api"}} {len(APIS)}.0' in server.get("/metrics").text


def test_a_client_that_leaves_while_paused_leaves_nothing_behind(pausing, keys):
    server, engine = model = pausing[1]["leaving"]
    stories, others, urgent = pause_a_story_on_every_api(pausing[0], model, keys)

    for call in stories.values():
        call.drop()
    server.wait_queue(queued=0, processing=len(APIS))
    urgent.release()

    assert texts(others) == {words(5)}
    server.wait_idle()
    assert not server.redis().keys("llm:running:*")
    assert len(engine.generations) == 2 * len(APIS), "none went on"
    for row in rows_of_stories(server):
        assert (row["outcome"], row["response"], row["charged"]) == ("cancelled", words(3), True)
    left = server.get("/api/usage", key=keys["leaving"]).json()["remaining"]
    assert left["uses"] == 100 - len(APIS)


def test_the_longest_running_reply_of_a_client_far_ahead_makes_way(pausing):
    model = pausing[1]["hog"]
    gate = model.engine.hold(after=3, times=3)
    options = {"ip": HOG, "max_tokens": 20}
    calls = model.begin_in_order(gate, [("kobold-sse", f"hog {it}", options) for it in range(3)])

    assert model.generate(ip=MEMBER, max_tokens=100).shown == words(100)

    gate.release()
    assert texts(calls) == {words(20)}
    assert model.paused()[0] == "hog 0"


def test_a_long_reply_makes_way_for_a_short_one_but_not_for_its_like(pausing):
    server, engine = model = pausing[1]["single"]
    gate = engine.hold(after=3, times=1)
    (long,) = model.begin_in_order(gate, [("kobold", "Long", {"ip": HOG, "max_tokens": 200})])

    with model.begin("websocket", ip=MEMBER, max_tokens=200) as alike:
        wait_a_keep_alive(alike)
        assert not model.paused()
    server.wait_queue(queued=0)
    assert model.generate(ip=MEMBER).shown == words(5)

    assert long.finish().shown == words(200)


def test_a_reply_that_could_not_go_on_as_it_was_is_never_paused(pausing):
    admin, model = pausing[0], pausing[1]["delicate"]
    gate = model.engine.hold(after=3)
    requests = [("chat-stream", name, fields) for name, fields in DELICATE.items()]
    calls = model.begin_in_order(gate, [*requests, ("completions", "Plain", {})])

    calls.append(model.begin(key=admin.key))
    wait_until(model.paused)
    calls.append(model.begin("websocket", key=admin.key))
    wait_a_keep_alive(calls[-1])

    assert model.paused() == ["Plain"]
    gate.release()
    assert texts(calls) == {words(5)}


def test_a_paused_reply_outlasts_the_queue_timeout(make_server, engine):
    server = make_server(engine, concurrent_gens=1, preempt_after=0.1, queue_timeout=2)
    engine.hold(after=3, times=1)
    gate = engine.hold(when="Short")
    story = begin(server, "chat-stream", max_tokens=200, ip=HOG)
    story.read(3)
    short = begin(server, prompt="Short", ip=MEMBER, seed=7)
    gate.wait()

    assert "No slot came free" in generate(server).error
    gate.release()

    assert (short.finish().shown, story.finish().shown) == (words(5), words(200))


def test_draining_a_backend_lets_the_reply_that_was_paused_there_finish(make_server, engine):
    server = make_server(engine.entry(name="box"), concurrent_gens=1, preempt_after=0.1)
    admin = Admin(server)
    engine.hold(after=3, times=1)
    gate = engine.hold(when="Short")
    story = begin(server, "chat-stream", max_tokens=200, ip=HOG)
    story.read(3)
    short = begin(server, prompt="Short", ip=MEMBER, seed=7)
    gate.wait()

    admin.call("PATCH", "/backends/box", {"drained": True})
    assert generate(server).status == 503
    wait_a_keep_alive(story)
    gate.release()

    assert (short.finish().shown, story.finish().shown) == (words(5), words(200))
