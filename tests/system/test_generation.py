"""The main job, on every API."""

import json
import os
import socket

import pytest

from tests.support.clients import (
    APIS,
    OPENAI_APIS,
    STREAMING_APIS,
    begin,
    generate,
    in_parallel,
    wait_until,
)
from tests.support.engine import words
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("generation")
engine, server = shared_server(fresh_rows=True, concurrent_gens=1)

every_api = pytest.mark.parametrize("api", APIS)


def test_text_arrives_exactly_as_the_engine_made_it(server, engine):
    pieces = [" door.", "\n", "a\u2028b\u2029c\x85", "🦙", " She opened the", '"\\', " \n"]
    engine.reply(*pieces)

    for api in APIS:
        result = generate(server, api, "She opened the", max_tokens=20)
        assert (result.text, result.error, result.complete) == ("".join(pieces), None, True), api

    assert [row["response"] for row in server.rows(len(APIS))] == ["".join(pieces)] * len(APIS)


def test_the_engines_usage_is_logged_and_shown_only_when_asked_for(server, engine):
    engine.reply("Hi", " there", usage=(5, 2))

    for api in APIS:
        result = generate(server, api)
        assert result.complete
        assert not any(event.get("choices") == [] for event in result.events)
    asked = generate(server, "chat-stream", stream_options={"include_usage": True})

    assert asked.body["choices"] == []
    assert asked.usage == {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
    counts = {(row["prompt_tokens"], row["response_tokens"]) for row in server.rows(len(APIS) + 1)}
    assert counts == {(5, 2)}


def test_the_openai_sdk_accepts_every_reply(server):
    client = server.openai()
    chat = {"model": "test-model", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}

    whole = client.chat.completions.create(**chat)
    with client.chat.completions.stream(**chat | {"max_tokens": 3}) as stream:
        roles = [
            event.snapshot.choices[0].message.role for event in stream if event.type == "chunk"
        ]
    completion = client.completions.create(model="gpt-4", prompt="Hi", max_tokens=3)

    assert whole.choices[0].message.content == completion.choices[0].text == words(3)
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 3)
    assert set(roles) == {"assistant"}
    assert completion.model == client.models.retrieve("test-model").id == "test-model"
    assert [model.id for model in client.models.list()] == ["test-model"]


def test_a_row_describes_its_request(server, engine):
    key = server.add_key()
    headers = {"User-Agent": "tests", "Cookie": "secret=1"}

    result = generate(server, prompt="Once", ip="10.0.2.7", key=key, headers=headers, top_k=3)

    (row,) = server.rows(1)
    assert row["request_id"] == result.headers["X-Request-Id"]
    assert (row["ip"], row["model"], row["prompt"]) == ("10.0.2.7", "test-model", "Once")
    assert (row["outcome"], row["is_error"], row["backend_response_code"]) == ("served", 0, 200)
    assert (row["request_url"], row["backend_url"]) == ("/api/v1/generate", engine.url)
    assert json.loads(row["parameters"])["top_k"] == 3
    assert json.loads(row["headers"])["user-agent"] == "tests"
    assert "secret" not in row["headers"]
    assert key not in str(row)
    assert 0 <= row["first_token_time"] <= row["gen_time"]
    assert row["request_id"] in server.log()


@every_api
def test_a_client_that_leaves_frees_its_slot_and_stops_the_engine(server, engine, api):
    for tokens_first in (0, 2):
        gate = engine.hold(after=tokens_first, when=f"leaver{tokens_first}")
        running = begin(server, api, f"leaver{tokens_first}")
        gate.wait()
        waiting = begin(server, api, "never")
        server.wait_queue(queued=1)
        waiting.drop()
        server.wait_queue(queued=0)
        following = begin(server, api)
        server.wait_queue(queued=1)

        running.drop()

        assert following.finish().text == words(5)
    wait_until(lambda: len(engine.cancelled) == 2)
    assert not any("never" in prompt for prompt in engine.prompts)
    outcomes = [(row["outcome"], row["response_tokens"]) for row in server.rows(6)]
    left, served = ("cancelled", 0), ("served", 5)
    assert outcomes == [left, left, served, ("cancelled", 2), left, served]
    server.wait_idle()


def test_connections_to_the_engine_are_reused(make_server, make_engine):
    engine = make_engine()
    server = make_server(engine)

    for _ in range(10):
        generate(server)

    assert len({it.request.connection_id for it in engine.generations}) <= 2  # a probe may overlap


def test_an_engine_that_resets_reused_connections_serves_each_request_once(
    make_server, make_engine
):
    engine = make_engine()
    server = make_server(engine, simultaneous_requests_per_ip=8)
    in_parallel(lambda _: generate(server), range(8))  # leaves several idle connections
    engine.resets_reused_connections = True

    assert [generate(server, prompt=f"n{n}").text for n in range(20)] == [words(5)] * 20

    assert engine.prompts[8:] == [f"n{n}" for n in range(20)]
    assert engine.resets
    assert "WARNING" not in server.log()


@pytest.mark.parametrize(("key", "after"), [("first_token_timeout", 0), ("silence_timeout", 2)])
def test_a_silent_engine_times_out(make_server, make_engine, key, after):
    engine = make_engine()
    server = make_server(engine, **{key: 0.3})
    engine.hold(after=after)

    result = generate(server, "chat")

    assert (result.status, "no token for 0.3 s" in result.error) == (503, True)
    wait_until(lambda: engine.cancelled)
    assert server.rows(1)[0]["outcome"] == "failed"


def test_successful_openai_replies_carry_the_estimated_wait(server):
    for api in OPENAI_APIS:
        assert generate(server, api).headers["x-ratelimit-reset-requests"] == "0s"


def test_sampling_can_be_switched_on_for_transformers(make_server, make_engine):
    engine = make_engine("openai")
    server = make_server(engine.entry(do_sample=True))

    assert generate(server, temperature=0.8).text == words(5)
    assert json.loads(engine.last.body["generation_config"]) == {"do_sample": True}


def test_a_client_that_falls_behind_still_gets_every_byte(make_server, make_engine):
    engine = make_engine()
    server = make_server(engine, simultaneous_requests_per_ip=4)
    pieces = [os.urandom(2000).hex() for _ in range(1500)]  # more than the kernel will buffer
    engine.reply(*pieces)

    calls = [begin(server, api, max_tokens=8000) for api in STREAMING_APIS]
    server.rows(len(calls), timeout=60)

    assert [call.finish().text == "".join(pieces) for call in calls] == [True] * len(calls)


def test_a_client_on_http_1_0_gets_its_stream_without_chunks(server, engine):
    engine.pace(0.01)
    body = b'{"prompt": "Hi", "max_length": 5}'
    head = b"POST /extra/generate/stream HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body)

    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as client:
        client.sendall(head + body)
        answer = b"".join(iter(lambda: client.recv(65536), b""))

    events = answer.partition(b"\r\n\r\n")[2].split(b"event: message\ndata: ")
    assert "".join(json.loads(event)["token"] for event in events[1:]) == words(5)
