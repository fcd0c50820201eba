"""A busy process reads replies less often. Nothing else about them may change."""

import pytest

from llm_server.wire.pacing import MANY_STREAMS, SEVERAL_STREAMS
from tests.support.clients import (
    STREAMING_APIS,
    begin,
    generate,
    others_running,
    row_of,
    wait_until,
)
from tests.support.engine import faults, words
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("pacing")

engine, server = shared_server({"flavour": "openai"}, concurrent_gens=64, silence_timeout=20)

MORE_STOPS_THAN_IT_TAKES = [f"never {number}" for number in range(5)]


@pytest.fixture
def busy(server, engine):
    with others_running(server, engine, SEVERAL_STREAMS):
        yield server


def was_to_close(engine):
    return engine.last.request.headers.get("connection") == "close"


def test_streams_of_a_busy_process_are_whole_and_no_token_stays_behind(server, engine):
    engine.pace(0.002)
    with others_running(server, engine, MANY_STREAMS):
        for api in STREAMING_APIS:
            gate = engine.hold(after=30, times=1)
            call = begin(server, api, max_tokens=60)
            while call.result.text != words(30):
                call.read()
            gate.release()

            assert (call.finish().text, call.result.complete) == (words(60), True), api

        stop = [*MORE_STOPS_THAN_IT_TAKES, words(21).removeprefix(words(20))]
        assert generate(server, "chat-stream", max_tokens=2000, stop=stop).text == words(20)
        wait_until(lambda: engine.last.outcome == "cancelled")


def test_a_blocking_reply_is_whole_however_many_rare_reads_it_takes(busy, engine):
    engine.pace(0.0005)

    result = generate(busy, "chat", max_tokens=1000)

    assert (result.text, result.usage["completion_tokens"]) == (words(1000), 1000)
    assert was_to_close(engine)


def test_only_a_reply_that_nobody_has_to_watch_is_read_rarely(busy, engine):
    for api, fields in (
        ("chat-stream", {"max_tokens": 100}),
        ("chat", {"max_tokens": 10}),
        ("chat", {"max_tokens": 100, "stop": MORE_STOPS_THAN_IT_TAKES}),
        ("kobold", {"max_tokens": 100, "genkey": "KCPP1"}),
    ):
        assert generate(busy, api, **fields).complete
        assert not was_to_close(engine), (api, fields)


def test_a_reply_is_read_at_once_if_its_engine_is_not_given_the_stop_strings(busy, engine):
    engine.reply({"reasoning_content": "Hm"}, "Yes.", "Ann:", "No.")

    for _ in range(2):  # the first shows that the model reasons
        assert generate(busy, "chat", max_tokens=100, stop=["Ann:"]).text == "Yes."

    assert "stop" not in engine.last.body and not was_to_close(engine)


def test_a_quiet_process_keeps_its_connection(server, engine):
    assert generate(server, "chat", max_tokens=100).complete
    assert not was_to_close(engine)


def test_a_rarely_read_reply_is_cancelled_when_its_client_leaves(busy, engine):
    gate = engine.hold(after=10, times=1)
    with begin(busy, "chat", max_tokens=100):
        gate.wait()

    wait_until(lambda: engine.last.outcome == "cancelled")
    assert was_to_close(engine)


def test_nothing_of_a_rarely_read_reply_is_lost_when_its_engine_breaks_off(busy, engine):
    engine.pace(0.002)
    engine.fail(faults.Die(after=40), times=1)

    row = row_of(busy, generate(busy, "completions", max_tokens=100))

    assert (row["outcome"], row["response"], was_to_close(engine)) == ("failed", words(40), True)


def test_a_slow_engine_is_not_taken_for_silent_but_a_silent_one_is(make_server, engine, cleanup):
    server = make_server(engine, concurrent_gens=8, silence_timeout=1.5)
    for number in range(SEVERAL_STREAMS):  # these never begin, so they cannot fall silent
        engine.hold(times=1)
        cleanup.enter_context(begin(server, "chat-stream", ip=f"10.9.0.{number}"))
        engine.wait_running(number + 1)
    engine.reply(length=8, times=1)
    engine.pace(0.3, times=1)

    assert generate(server, "completions", max_tokens=100).text == words(8)
    assert (was_to_close(engine), len(engine.generations)) == (True, SEVERAL_STREAMS + 1)

    engine.fail(faults.Silence(after=10), times=1)
    assert "no token for 1.5 s" in generate(server, "completions", max_tokens=100).error
