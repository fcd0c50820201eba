"""A prompt or a chat that is too long for the context."""

import pytest

from tests.support.clients import OPENAI_APIS, generate
from tests.support.engine import tokenizer, words
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("trimming")
CONTEXT = 400
engine, server = shared_server({"context": CONTEXT}, openai_silent_trim=True)

STORY = " ".join(f"s{number}" for number in range(2000))
SYSTEM = {"role": "system", "content": "Be brief."}


def turn(number):
    call = {"id": f"c{number}", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    return [
        {"role": "user", "content": f"Question {number}"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "a long result " * 5},
        {"role": "assistant", "content": f"Answer {number}"},
    ]


@pytest.mark.parametrize("api", ["kobold", "kobold-sse", "websocket"])
def test_a_story_keeps_its_memory_and_its_end_and_leaves_room(server, engine, api):
    result = generate(server, api, STORY, memory="Remember this.\n", max_tokens=50)

    memory, kept = engine.last.prompt.split("\n")
    assert (memory, STORY.endswith(kept), result.text) == ("Remember this.", True, words(50))
    assert 0.9 * (CONTEXT - 50) < tokenizer.count(engine.last.prompt) <= CONTEXT - 50


@pytest.mark.parametrize("field", ["max_context_length", "truncation_length"])
def test_a_client_may_ask_for_less_context_but_not_for_more(server, engine, field):
    for asked, given in ((100, 100), (6144, CONTEXT), (0, CONTEXT)):
        assert generate(server, prompt=STORY, max_tokens=20, **{field: asked}).text == words(20)
        assert 0.9 * given - 20 < tokenizer.count(engine.last.prompt) <= given - 20


def test_a_memory_that_fills_the_context_leaves_room_for_the_story(server, engine):
    assert generate(server, prompt=" The end.", memory=STORY).text == words(5)

    assert engine.last.prompt.endswith("s1999 The end.")


def test_a_reply_longer_than_the_context_is_shortened_and_the_prompt_kept(server, engine):
    result = generate(server, prompt="Once upon a time", max_tokens=768)

    assert (engine.last.prompt, result.text) == ("Once upon a time", words(CONTEXT - 4))


def test_a_prompt_that_surely_fits_costs_no_call_to_the_tokenizer(server, engine):
    assert generate(server).text == words(5)
    assert not engine.tokenizer_calls


@pytest.mark.parametrize("api", ["chat", "chat-stream"])
@pytest.mark.parametrize("reply_tokens", [20, 27, 34, 41])
def test_silent_trim_drops_the_oldest_whole_turns(server, engine, api, reply_tokens):
    note = {"role": "system", "content": "It is raining."}
    history = [message for number in range(1, 40) for message in turn(number)]
    history.append({"role": "user", "content": "And now?"})

    result = generate(
        server, api, messages=[SYSTEM, *turn(0), note, *history], max_tokens=reply_tokens
    )

    first, second, *kept = engine.last.body["messages"]
    assert (first, second, result.text) == (SYSTEM, note, words(reply_tokens))
    assert (kept[0]["role"], kept) == ("user", history[-len(kept) :])
    assert CONTEXT / 2 < tokenizer.count(engine.last.prompt) <= CONTEXT - reply_tokens


def test_silent_trim_never_drops_the_last_turn(server):
    result = generate(server, "chat", messages=[*turn(0), {"role": "user", "content": STORY}])

    assert (result.status, result.body["error"]["code"]) == (400, "context_length_exceeded")


def test_silent_trim_works_where_only_the_engine_knows_its_context(make_server, make_engine):
    engine = make_engine("openai", context=CONTEXT)
    server = make_server(engine, openai_silent_trim=True)
    history = [message for number in range(40) for message in turn(number)][:-3]

    assert generate(server, "chat", messages=[SYSTEM, *history]).text == words(5)
    assert engine.last.body["messages"][:: len(engine.last.body["messages"]) - 1] == [
        SYSTEM,
        history[-1],
    ]


def test_without_silent_trim_too_long_is_refused(make_server, engine):
    server = make_server(engine)

    for api in OPENAI_APIS:
        result = generate(server, api, STORY)
        assert (result.status, result.body["error"]["code"]) == (400, "context_length_exceeded")
    assert not engine.generations
