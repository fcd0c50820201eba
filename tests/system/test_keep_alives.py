"""A stream that waits is never silent for long, so that no proxy drops it."""

import re
import time

import pytest

from tests.support.clients import SSE_APIS, STREAMING_APIS, begin, in_parallel
from tests.support.engine import faults, words
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("keep_alives")
engine, server = shared_server(concurrent_gens=4, simultaneous_requests_per_ip=8)


def test_keep_alives_flow_in_the_queue_and_before_the_first_token(server, engine):
    busy, thinking = engine.hold(when="busy"), engine.hold(when="Hello")
    holders = [begin(server, prompt="busy") for _ in range(4)]
    busy.wait(4)
    calls = {}
    for api in STREAMING_APIS:
        calls[api] = begin(server, api)
        server.wait_queue(queued=len(calls))

    def wait_six_seconds():
        """By counting keep-alives: one in 2 s, or one a second on the websocket."""
        for api, call in calls.items():
            for _ in range(6 if api == "websocket" else 3):
                call.read_comment()

    began = time.monotonic()
    wait_six_seconds()
    busy.release()
    thinking.wait(4)
    for api in SSE_APIS:
        while calls[api].read_comment() != "working":
            pass
    wait_six_seconds()
    waited = time.monotonic() - began
    thinking.release()

    for position, (api, call) in enumerate(calls.items(), 1):
        result = call.finish()
        assert (result.text, result.complete) == (words(5), True)
        assert len(result.comments) >= waited // 3, "A proxy may drop it after 3 s of silence."
        if api in SSE_APIS:
            assert re.fullmatch(rf"queued position={position} wait=\d+s", result.comments[0])
            assert result.comments[-3:] == ["working"] * 3
            assert result.headers["X-Accel-Buffering"] == "no"
    assert {holder.finish().text for holder in holders} == {words(5)}


def test_a_failure_after_the_first_keep_alive_arrives_inside_the_stream(server, engine):
    gate = engine.hold()
    engine.fail(faults.Die(after=0))
    calls = [begin(server, api) for api in SSE_APIS]
    assert in_parallel(lambda call: call.read_comment(), calls) == ["working"] * 3

    gate.release()

    for result in [call.finish() for call in calls]:
        assert (result.status, "The generation failed" in result.shown) == (200, True)
        assert result.finish_reason in (None, "error")
