"""A backend that fails or misbehaves, before a reply or in the middle of one."""

import pytest

from tests.support.clients import APIS, STREAMING_APIS, begin, generate, wait_until
from tests.support.engine import faults, words
from tests.support.ports import free_port

BEFORE_ANY_TEXT = [faults.Status(500), faults.Status(503), faults.Reset(), faults.Html(502)]
MID_STREAM = [
    faults.Die(after=3),
    faults.EndEarly(after=3),
    faults.ErrorEvent(after=3),
    faults.CutOff(after=3),
    faults.Silence(after=3, comments=True),
]


def test_a_failure_before_any_text_is_retried_unseen(make_server, make_engine):
    bad = [make_engine(model=f"model-{number}") for number in range(len(BEFORE_ANY_TEXT))]
    for engine, fault in zip(bad, BEFORE_ANY_TEXT, strict=True):
        engine.fail(fault)
    spares = [make_engine(model=engine.model) for engine in bad]
    server = make_server(*bad, *spares)

    for engine, spare in zip(bad, spares, strict=True):
        results = [generate(server, api, f"{api}\n", model=engine.model) for api in APIS]
        assert [result.shown for result in results] == [words(5)] * len(APIS)
        assert len(spare.generations) == len(APIS)
        assert 1 <= len(engine.generations) <= 3  # and then it rested

    assert {row["outcome"] for row in server.rows(len(bad) * len(APIS))} == {"served"}
    server.wait_idle()


def test_a_backend_that_refuses_connections_rests_until_it_is_back(make_server, make_engine):
    gone, good = make_engine(), make_engine()
    server = make_server(gone, good)
    gone.stop()

    assert [generate(server, prompt=f"p{n}").text for n in range(6)] == [words(5)] * 6

    assert server.stats()["models"]["test-model"]["slots"] == 16
    gone.start()
    wait_until(lambda: server.stats()["models"]["test-model"]["slots"] == 32)


def test_a_poisonous_request_cannot_take_the_cluster_out(make_server, make_engine):
    engines = [make_engine() for _ in range(3)]
    server = make_server(*engines)
    for engine in engines:
        engine.fail(faults.Status(500), when="poison")

    for _ in range(6):
        assert generate(server, prompt="poison").status == 503
        assert generate(server).status == 200

    assert sum(engine.prompts.count("poison") for engine in engines) == 18
    wait_until(lambda: server.stats()["models"]["test-model"]["slots"] == 48, timeout=1.5)
    server.wait_idle()


@pytest.mark.parametrize("signal", ["kill", "pause"])
def test_24_replies_survive_the_loss_of_their_engine(
    make_server, make_engine, make_engine_process, signal
):
    doomed, spare = make_engine_process(hold_after=7), make_engine(healthy=False)
    server = make_server(doomed, spare, concurrent_gens=24, silence_timeout=6, workers=2)
    apis = [APIS[number % len(APIS)] for number in range(24)]
    calls = [begin(server, api, max_tokens=20, ip=f"10.0.2.{n}") for n, api in enumerate(apis)]
    doomed.wait_held(24)
    spare.recover()
    wait_until(lambda: server.log().count("backend-2 at " + spare.url + " is up") == 2)

    getattr(doomed, signal)()

    results = [call.finish() for call in calls]
    assert [(result.shown, result.complete) for result in results] == [(words(20), True)] * 24
    assert {it.body["max_tokens"] for it in spare.generations} == {13}
    rows = server.rows(24)
    assert {(row["response"], row["response_tokens"]) for row in rows} == {(words(20), 20)}
    undisturbed = [generate(server, api).usage["prompt_tokens"] for api in ("chat", "completions")]
    assert {row["prompt_tokens"] for row in rows} == set(undisturbed)
    server.wait_idle()


@pytest.mark.parametrize("flavour", ["vllm", "llamacpp"])
def test_every_kind_of_break_is_continued(make_server, make_engine, flavour):
    pairs = {}
    for number, fault in enumerate(MID_STREAM):
        bad = make_engine(flavour, model=f"model-{number}")
        bad.fail(fault)
        pairs[bad] = make_engine(flavour, model=bad.model)
    server = make_server(*pairs, *pairs.values(), silence_timeout=1)

    for bad, spare in pairs.items():
        # The stop string begins before the break and ends after it.
        options = {"max_tokens": 9, "stop": ["w2 w3 w4"], "model": bad.model}
        result = generate(server, "chat-stream", **options)
        assert (result.shown, result.finish_reason) == (words(2) + " ", "stop")
        assert len(bad.generations) == len(spare.generations) == 1
    server.wait_idle()


def test_with_no_other_backend_the_partial_text_ends_in_a_clear_error(server, engine):
    engine.fail(faults.Die(after=3))

    for api in APIS:
        result = generate(server, api)
        assert "The reply was cut off" in result.shown
        if api in STREAMING_APIS:
            assert result.text.startswith(words(3))
            assert result.finish_reason in (None, "error")
        else:
            assert (result.status, result.text) == (503, "")

    rows = server.rows(len(APIS))
    assert [(row["outcome"], row["response"], row["response_tokens"]) for row in rows] == [
        ("failed", words(3), 3 if api in STREAMING_APIS else 0) for api in APIS
    ], "A member is charged for what they received."
    server.wait_idle()


def test_a_constrained_answer_that_was_shown_is_not_continued(make_server, make_engine):
    engines = [make_engine(), make_engine()]
    server = make_server(*engines)
    for engine in engines:
        engine.fail(faults.Die(after=2))
    requests = [{"n": 2}, {"response_format": {"type": "json_object"}}]

    for request in requests:
        result = generate(server, "chat-stream", **request)
        assert ("cut off" in result.error, result.complete) == (True, False)

    assert sum(len(engine.generations) for engine in engines) == len(requests)


def test_a_bad_backend_costs_one_request_and_learns_and_leaks_nothing(make_server, make_engine):
    engine = make_engine(api_key="engine-secret")
    server = make_server(engine)
    key = server.add_key()
    chatty = f"Bad key engine-secret at {engine.url}/v1"
    wrong_shapes = ["[1]", '{"choices": [7]}', '{"choices": [{"delta": {"content": 7}}]}']
    misdeeds = [
        faults.Html(),
        faults.Html(400),
        faults.Redirect(),
        faults.CutOff(after=1),
        faults.EndlessLine(after=1),
        faults.Status(400, message=chatty),
        faults.Status(401, message=chatty),
        faults.ErrorEvent(1, chatty),
        *(faults.Status(200, body=f"data: {event}\n\n") for event in wrong_shapes),
    ]

    for fault in misdeeds:
        engine.fail(fault, times=1)
        result = generate(server, "chat", key=key, headers={"Cookie": "a=1", "X-Mine": "1"})
        assert result.status in (400, 503), fault
        assert "engine-secret" not in result.error
        assert str(engine.port) not in result.error
        assert generate(server, "chat").text == words(5), fault

    assert "/redirected" not in {request.path for request in engine.requests}
    assert not any({"cookie", "x-mine"} & request.headers.keys() for request in engine.requests)
    assert key not in str([request.headers for request in engine.requests])
    assert "engine-secret" not in server.log() + str(server.rows(2 * len(misdeeds)))
    server.wait_idle()


def test_a_reply_that_the_engine_aborted_does_not_look_complete(server, engine):
    engine.reply("Half", " a", finish_reason="abort")

    result = generate(server, "chat-stream")

    assert ("cut off" in result.error, result.complete) == (True, False)


def test_an_engine_that_floods_us_with_comments_starves_nobody(make_server, engine):
    class Flood(faults.Fault):
        after, lasts = 1, True

        def strike(self, generation, flavour):
            while True:
                generation.connection.send_chunk(b": ping\n\n" * 50_000)

    server = make_server(engine, silence_timeout=1)
    engine.fail(Flood(), when="flood")

    flooded = begin(server, "chat", "flood", timeout=15)

    assert generate(server, timeout=15).text == words(5)
    assert "no token for 1 s" in flooded.finish().error


def test_oobabooga_without_its_websocket_is_asked_over_http(make_server, make_engine):
    engine = make_engine("oobabooga")
    server = make_server(engine.entry(stream_url=f"ws://127.0.0.1:{free_port()}/"))

    result = generate(server, "completions", max_tokens=30)

    assert result.text == words(30)
    assert 20 <= result.usage["completion_tokens"] <= 30
