"""Keys, limits, the queue and the rest work alike in the Anthropic, Responses and Ollama APIs."""

import json

import pytest

from tests.support.clients import begin, in_parallel, wait_until
from tests.support.dialects import DIALECTS, STREAMS, WAYS, ask, dialect_of, start, user
from tests.support.engine import Engine, Moderation, faults, tokenizer, words
from tests.support.sharing import serving, shared_server

pytestmark = pytest.mark.xdist_group("dialect_path")
engine, server = shared_server({"context": 1024}, concurrent_gens=3, simultaneous_requests_per_ip=1)
each_way = pytest.mark.parametrize("way", WAYS)

APIS = {"anthropic": "anthropic", "responses": "openai-responses", "ollama": "ollama-chat"}
LONG_CHAT = [user("old " * 1100), {"role": "assistant", "content": "Yes."}, user("And now?")]


@pytest.fixture(scope="module")
def pair():
    with Engine(context=1024) as one, Engine(context=1024) as other:
        yield one, other


@pytest.fixture(scope="module")
def guarded(pair):
    """Wants a key, blocks what is flagged, trims, and has a second engine."""
    with Moderation() as moderation:
        config = moderation.config(openai_moderation_action="block", openai_moderation_timeout=20)
        with serving(*pair, auth_required=True, openai_silent_trim=True, **config) as server:
            yield server


@pytest.fixture(scope="module")
def key(guarded):
    return guarded.add_key()


def check_refusal(answer, way, status, code, kind):
    """`kind` is Anthropic's type of error."""
    assert answer.status == status
    if dialect_of(way) == "anthropic":
        problem = {"type": kind, "message": answer.error, "details": {"error_code": code}}
        assert answer.whole == {"type": "error", "error": problem}
    elif dialect_of(way) == "responses":
        assert answer.whole["error"]["code"] == code
    elif way == "ollama":
        assert answer.whole == {"error": answer.error}
    else:
        assert answer.whole["message"]["content"] == f"[Error {status}: {answer.whole['error']}]"


@each_way
def test_a_request_has_its_row_and_its_metric(server, way):
    api = APIS[dialect_of(way)]

    def counted():
        name = f'llm_server_requests_total{{api="{api}",model="test-model",outcome="served"}} '
        lines = server.get("/metrics").text.splitlines()
        return sum(float(line.removeprefix(name)) for line in lines if line.startswith(name))

    before = counted()
    answer = ask(server, way, "When?", max_tokens=3)

    row = server.row_of(answer)
    assert (row["api"], row["model"], row["outcome"]) == (api, "test-model", "served")
    assert (row["prompt_tokens"], row["response_tokens"]) == answer.usage
    assert (json.loads(row["prompt"]), row["response"]) == ([user("When?")], words(3))
    wait_until(lambda: counted() == before + 1)


@each_way
def test_a_client_over_its_limit_is_told_to_wait(server, engine, way):
    gate = engine.hold()
    with begin(server):
        gate.wait()
        answer = ask(server, way)
    server.wait_idle()

    check_refusal(answer, way, 429, "rate_limit_exceeded", "rate_limit_error")
    assert 1 <= int(answer.headers["Retry-After"]) <= 60


@each_way
def test_a_client_that_leaves_frees_the_engine(server, engine, way):
    gate = engine.hold(after=2)
    with start(server, way):
        gate.wait()

    wait_until(lambda: engine.cancelled)
    server.wait_idle()


@each_way
def test_a_chat_that_is_too_long_is_refused_before_the_stream_opens(server, engine, way):
    answer = ask(server, way, LONG_CHAT)

    check_refusal(answer, way, 400, "context_length_exceeded", "invalid_request_error")
    assert not engine.generations
    if dialect_of(way) == "anthropic":
        tokens = tokenizer.count_chat(LONG_CHAT)
        assert answer.error == f"prompt is too long: {tokens} tokens > 1024 maximum"
        assert answer.headers["x-should-retry"] == "false"


@pytest.mark.parametrize(
    ("way", "wish"), [("responses", {"truncation": "auto"}), ("ollama", {"truncate": True})]
)
def test_a_client_may_ask_for_trimming(server, engine, way, wish):
    assert ask(server, way, LONG_CHAT, **wish).status == 200
    assert engine.last.body["messages"] == LONG_CHAT[2:]


def test_a_queued_stream_is_kept_alive_in_its_own_shape(server, engine):
    gate = engine.hold(when="busy")
    holders = [begin(server, prompt="busy", ip=f"10.0.0.{number}") for number in range(3)]
    gate.wait(3)
    waiting = [start(server, way, ip=f"10.0.1.{at}") for at, way in enumerate(STREAMS)]

    anthropic, responses, ollama = in_parallel(
        lambda pair: [pair[0].read() for _ in range(pair[1])],
        list(zip(waiting, (3, 3, 2), strict=True)),
    )
    gate.release()

    assert [event["type"] for event in anthropic] == ["message_start", "ping", "ping"]
    assert [event["type"] for event in responses[1:]] == ["response.in_progress"] * 2
    assert [line["message"] for line in ollama] == [{"role": "assistant", "content": ""}] * 2
    assert [exchange.finish().text for exchange in waiting] == [words(20)] * 3
    assert [holder.finish().text for holder in holders] == [words(5)] * 3


@pytest.mark.parametrize("way", STREAMS)
def test_a_failure_in_mid_stream_comes_in_the_dialects_shape(server, engine, way):
    engine.reply({"reasoning": "Hm."}, "At", " noon.", times=1)
    engine.fail(faults.Die(after=2), times=1)
    gate = engine.hold(after=2, times=1)
    exchange = start(server, way)
    exchange.read()
    gate.release()

    answer = exchange.finish()

    assert answer.status == 200
    assert answer.error.startswith("The reply was cut off")
    before, last = answer.events[-2:]
    if dialect_of(way) == "anthropic":
        assert (last["error"]["type"], answer.ending) == ("api_error", None)
    elif dialect_of(way) == "responses":
        assert (before["type"], before["error"]["message"]) == ("error", answer.error)
        assert last["response"]["error"]["code"] == before["code"] == "generation_failed"
    else:
        assert answer.text == f"At\n\n[Error 503: {answer.error}]"
    assert server.row_of(answer)["outcome"] == "failed"
    assert ask(server, way).text == words(20)  # which also keeps the backend in good standing


@each_way
def test_a_key_is_needed_and_may_come_in_either_header(guarded, key, way):
    check_refusal(ask(guarded, way), way, 401, "missing_api_key", "authentication_error")

    assert ask(guarded, way, key=key).status == 200
    assert ask(guarded, way, headers={"x-api-key": key}).status == 200


def test_every_dialect_is_charged_to_the_key(guarded):
    key = guarded.add_key(max_uses=len(DIALECTS))
    assert [ask(guarded, way, key=key).status for way in DIALECTS] == [200] * 3

    for way in WAYS:
        answer = ask(guarded, way, key=key)
        check_refusal(answer, way, 403, "insufficient_quota", "permission_error")


@each_way
def test_a_flagged_chat_is_refused(guarded, key, way):
    answer = ask(guarded, way, "A forbidden thing", key=key)

    check_refusal(answer, way, 400, "content_policy_violation", "invalid_request_error")


@pytest.mark.parametrize("way", DIALECTS)
def test_a_long_chat_loses_its_oldest_turns(guarded, key, way):
    answer = ask(guarded, way, LONG_CHAT, key=key)

    assert answer.usage[0] == tokenizer.count_chat(LONG_CHAT[2:])


@each_way
def test_a_reply_goes_on_elsewhere_when_its_engine_dies(guarded, pair, key, way):
    for engine in pair:
        engine.reset()
    gates = [engine.hold(after=3, times=1) for engine in pair]
    exchange = start(guarded, way, key=key)
    wait_until(lambda: any(gate.held for gate in gates))
    dying, spared = pair if gates[0].held else pair[::-1]

    dying.last.fault = faults.Die(after=3)
    for gate in gates:
        gate.release()
    answer = exchange.finish()

    assert (answer.text, answer.error, answer.usage[1]) == (words(20), None, 20)
    assert spared.last.prompt.endswith(words(3))
