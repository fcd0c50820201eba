"""Replies that reason and call tools survive their engine, and make way for others."""

import random

import pytest

from tests.support import agent_reply
from tests.support.agent_reply import CALLS, PORTS, REASONING, TEXT, THOUGHTS, TOKENS, WORDS
from tests.support.clients import generate
from tests.support.dialects import PATHS, TOOLS, ask, call_piece, dialect_of, start
from tests.support.engine import faults, words
from tests.support.waiting import wait_until

IN_REASONING, IN_TEXT, IN_FIRST_CALL = 3, len(THOUGHTS) + 2, len(THOUGHTS) + len(WORDS) + 2
IN_SECOND_CALL = TOKENS - 1
THOUGHTS_AND_WORDS = [*({"reasoning_content": thought} for thought in THOUGHTS), *WORDS]


@pytest.fixture
def make_pair(make_server, make_engine):
    """Two engines, of which whichever is asked first follows the faults that the first is given."""

    def make(flavour="vllm", **config):
        first, second = make_engine(flavour), make_engine(flavour)
        first.share_faults(second)
        for engine in (first, second):
            engine.reply_with(agent_reply.script)
        return make_server(first, second, **config), first, second

    return make


def begin(server, way, prompt="Hello", **fields):
    return start(server, way, prompt, tools=TOOLS[dialect_of(way)], **{"max_tokens": 99} | fields)


def assert_whole(answer, thoughts_before=""):
    assert answer.error is None
    assert answer.reasoning == thoughts_before + REASONING
    assert answer.text == TEXT
    assert [arguments for _, _, arguments in answer.calls] == [{"port": port} for port in PORTS]
    assert len({call_id for call_id, _, _ in answer.calls}) == len(PORTS)
    assert answer.usage[1] == TOKENS + thoughts_before.count(" ")


def shown_before(point, flavour):
    is_afresh = flavour == "vllm" and 0 < point <= len(THOUGHTS)
    return "".join(THOUGHTS[:point]) + "\n\n" if is_afresh else ""


@pytest.mark.parametrize("flavour", ["vllm", "llamacpp"])
@pytest.mark.parametrize("dialect", PATHS)
def test_24_streams_are_whole_when_their_engine_is_killed(
    make_server, make_engine, dialect, flavour
):
    doomed, spare = make_engine(flavour), make_engine(flavour, healthy=False)
    points = [*range(TOKENS), *random.Random(dialect).sample(range(TOKENS), 24 - TOKENS)]
    gates = [doomed.hold(point, when=f"case-{number}.") for number, point in enumerate(points)]
    for engine in (doomed, spare):
        engine.reply_with(agent_reply.script)
    server = make_server(doomed, spare, concurrent_gens=24)
    key = server.add_key()
    streams = [begin(server, f"{dialect}-stream", f"case-{n}.", key=key) for n in range(24)]
    for gate in gates:
        gate.wait()
    spare.recover()
    server.wait_for_log(f"{spare.url} is up")

    doomed.stop()

    answers = [stream.finish() for stream in streams]
    for point, answer in zip(points, answers, strict=True):
        assert_whole(answer, shown_before(point, flavour))
        if dialect == "anthropic":
            kinds = [block["type"] for block in answer.whole["content"]]
            assert kinds == ["thinking", "text", "tool_use", "tool_use"]
    charged = sorted(row["response_tokens"] for row in server.rows(24))
    assert charged == sorted(answer.usage[1] for answer in answers)
    server.wait_idle()


@pytest.mark.parametrize("flavour", ["vllm", "llamacpp", "openai"])
def test_a_blocking_reply_is_whole_wherever_its_engine_dies(make_pair, flavour):
    server, first, second = make_pair(flavour)

    for point, dialect in zip(
        (IN_REASONING, IN_TEXT, IN_FIRST_CALL, IN_SECOND_CALL), PATHS, strict=True
    ):
        first.fail(faults.Die(after=point), times=1)
        assert_whole(begin(server, dialect).finish())

    assert len(first.generations + second.generations) == 8


@pytest.mark.parametrize("fields", [{"n": 2}, {"response_format": {"type": "json_object"}}])
def test_a_blocking_reply_that_no_engine_can_continue_starts_over(make_server, make_engine, fields):
    first, second = make_engine(), make_engine()
    first.share_faults(second)
    first.fail(faults.Die(after=3), times=1)
    server = make_server(first, second)

    whole = ask(server, "chat", max_tokens=6, **fields).whole

    choices = fields.get("n", 1)
    assert [choice["message"]["content"] for choice in whole["choices"]] == [words(6)] * choices
    assert server.rows(1)[0]["response_tokens"] == 6 * choices


def test_a_stream_with_a_schema_survives_while_it_only_reasons(make_pair):
    server, first, _ = make_pair("llamacpp")
    first.fail(faults.Die(after=IN_REASONING), times=1)

    answer = ask(server, "chat-stream", max_tokens=99, response_format={"type": "json_object"})

    assert (answer.reasoning, answer.text) == (shown_before(IN_REASONING, "vllm") + REASONING, TEXT)


def test_thinking_afresh_stays_within_max_tokens(make_pair):
    server, first, _ = make_pair()
    first.fail(faults.Die(after=5), times=1)

    answer = begin(server, "chat-stream", max_tokens=10).finish()

    assert (answer.ending, answer.usage[1], answer.reasoning.count(" ")) == ("length", 10, 10)


def test_a_delivered_call_is_not_repeated_in_other_words(make_pair):
    server, first, second = make_pair()
    first.fail(faults.Die(after=IN_SECOND_CALL), times=1)
    reworded = [call_piece(0, '{"port": "OBAN"}', "timetable"), *CALLS[3:]]
    for engine in (first, second):
        engine.reply_with(
            lambda body: reworded if len(body["messages"]) > 1 else agent_reply.script(body)
        )

    assert_whole(begin(server, "anthropic-stream").finish())


@pytest.mark.parametrize("rewritten", [CALLS[3:], CALLS[3:] + CALLS[:3]], ids=["alone", "first"])
def test_the_unfinished_call_is_not_taken_for_a_delivered_one(make_pair, rewritten):
    server, first, second = make_pair()
    begun = [*THOUGHTS_AND_WORDS, *CALLS[:5], call_piece(1, '"Mal'), call_piece(1, 'laig"}')]
    first.fail(faults.Die(after=len(begun) - 1), times=1)
    for engine in (first, second):
        engine.reply_with(lambda body: rewritten if len(body["messages"]) > 1 else begun)

    assert_whole(begin(server, "chat-stream").finish())


def test_calls_that_are_written_twice_use_up_the_length_once(make_pair):
    server, first, _ = make_pair()
    first.fail(faults.Die(after=IN_SECOND_CALL), times=1)

    assert_whole(begin(server, "chat-stream", max_tokens=TOKENS + 1).finish())


def test_a_call_that_its_engine_ends_in_the_middle_is_left_out(server, engine):
    engine.reply(*CALLS[:5])

    answer = begin(server, "chat-stream").finish()

    assert ([call[2] for call in answer.calls], answer.ending) == ([{"port": "Oban"}], "length")


def test_a_reply_is_not_paused_if_thinking_afresh_would_crowd_out_its_answer(make_server, engine):
    engine.reply_with(agent_reply.script)
    gate = engine.hold(len(THOUGHTS) - 1, when="hog")
    server = make_server(engine, concurrent_gens=1, preempt_after=0.2)
    key = server.add_key(priority=0)
    hog = start(server, "chat-stream", "hog", max_tokens=len(THOUGHTS_AND_WORDS) + 1)
    gate.wait()

    with start(server, "chat-stream", key=key) as second:
        assert second._connection.getresponse().readline().startswith(b": queued")
        gate.release()
    assert hog.finish().text == TEXT


def test_an_engine_that_refuses_to_continue_starts_a_blocking_reply_over(make_pair):
    server, first, _ = make_pair()
    first.fail(faults.Die(after=IN_TEXT), times=1)
    first.fail(faults.Status(400, message="The final message is not in the chat."), times=1)

    assert_whole(begin(server, "chat").finish())


@pytest.mark.parametrize("dialect", PATHS)
def test_no_client_gets_half_a_call(server, engine, dialect):
    engine.reply_with(agent_reply.script)

    for way in (dialect, f"{dialect}-stream"):
        answer = begin(server, way, max_tokens=IN_SECOND_CALL).finish()
        assert [arguments for _, _, arguments in answer.calls] == [{"port": "Oban"}]
        assert "call_1" not in str(answer.events)

    engine.fail(faults.Die(after=IN_FIRST_CALL))
    answer = begin(server, f"{dialect}-stream").finish()
    assert "cut off" in answer.error
    assert "call_0" not in str(answer.events)
    assert server.row_of(answer)["response_tokens"] == len(THOUGHTS) + len(WORDS)


def test_a_stream_hears_keep_alives_while_a_call_is_held(server, engine):
    engine.reply(*CALLS)
    gate = engine.hold(after=2)

    with begin(server, "anthropic-stream") as stream:
        assert [stream.read()["type"] for _ in range(2)] == ["message_start", "ping"]
        gate.release()
        assert len(stream.finish().calls) == 2


def test_a_reasoning_reply_makes_way_and_starts_over_only_once(make_server, engine):
    engine.reply_with(agent_reply.script)
    gate = engine.hold(IN_REASONING, when="hog")
    server = make_server(engine, concurrent_gens=1, preempt_after=0.2)
    key = server.add_key(priority=0)
    hog = begin(server, "chat-stream", "hog")
    gate.wait()

    assert ask(server, "chat", key=key, max_tokens=99).text == TEXT

    wait_until(lambda: len(engine.generations) == 3 and gate.held)
    with start(server, "chat-stream", key=key, max_tokens=99) as second:
        assert second._connection.getresponse().readline().startswith(b": queued")
        assert len(engine.cancelled) == 1
        gate.release()
    assert_whole(hog.finish(), shown_before(IN_REASONING, "vllm"))


def test_the_reply_that_loses_no_work_is_the_one_that_makes_way(make_server, engine):
    engine.reply_with(agent_reply.script)
    gates = [
        engine.hold(IN_REASONING, when="thinker"),
        engine.hold(IN_TEXT, when="writer", times=1),
    ]
    server = make_server(engine, concurrent_gens=2, preempt_after=1)
    key, hogs = server.add_key(priority=0), []
    for number, name in enumerate(("thinker", "writer")):
        hogs.append(begin(server, "chat-stream", name, ip=f"10.0.0.{number}"))
        gates[number].wait()

    assert ask(server, "chat", key=key, max_tokens=99).text == TEXT

    gates[0].release()
    for hog in hogs:
        assert_whole(hog.finish())
    assert ["writer" in paused.prompt for paused in engine.cancelled] == [True]


def test_the_time_for_a_first_token_grows_with_the_prompt(make_server, make_engine):
    engine = make_engine(first_delay=1.5)
    server = make_server(engine, first_token_timeout=0.5)

    assert generate(server, "chat", "word " * 2000).text == words(5)
    assert "no token" in generate(server, "chat").error


def test_a_key_with_no_limit_may_have_32_requests_unless_the_admin_has_set_one(make_server, engine):
    engine.hold()
    server = make_server(engine, concurrent_gens=8)
    key = server.add_key()

    streams = [start(server, "chat-stream", key=key) for _ in range(32)]
    server.wait_queue(queued=24, processing=8)

    assert "your limit is 32, for this key" in ask(server, "chat", key=key).error
    for stream in streams:
        stream.drop()


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic"])
def test_an_agent_is_told_a_wait_that_it_can_use(server, engine, dialect):
    key = server.add_key(daily_tokens=0)
    spent = ask(server, dialect, key=key)
    engine.stop()
    wait_until(lambda: not server.stats()["online"])

    assert int(ask(server, dialect).headers["Retry-After"]) == 30
    assert (spent.status, "midnight" in spent.error) == (429, True)
    assert int(spent.headers.get("Retry-After", 0)) <= 900  # It is less just before midnight.
