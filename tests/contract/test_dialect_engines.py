"""The Anthropic, Responses and Ollama dialects work on every engine."""

import contextlib

import pytest

from tests.support.dialects import TOOLS, WAYS, ask, call_piece, dialect_of, user
from tests.support.engine import FLAVOURS, Engine, words
from tests.support.sharing import serving

PROMPT_ONLY = ("vllm-legacy", "oobabooga")
CANNOT_CONTINUE = ("transformers", "openai", "hosted")
on_stand_ins = pytest.mark.xdist_group("dialect_engines")


@pytest.fixture(scope="module")
def engines():
    with contextlib.ExitStack() as stack:
        yield {it: stack.enter_context(Engine(it, model=f"on-{it}")) for it in FLAVOURS}


@pytest.fixture(scope="module")
def server(engines):
    with serving(*engines.values()) as server:
        yield server


@pytest.fixture
def engine(engines, flavour):
    engines[flavour].reset()
    return engines[flavour]


@pytest.fixture
def model(server, flavour):
    """Some engines report another name than they were given."""
    (name,) = (
        it["id"]
        for it in server.get("/v1/models").json()["data"]
        if it["id"].removesuffix(":latest").rpartition("/")[2] in (flavour, f"on-{flavour}")
    )
    return name


@on_stand_ins
@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_reply_ends_at_its_length_or_its_stop_string(server, engine, flavour, model):
    for way in WAYS:
        cut = ask(server, way, model=model, max_tokens=3)
        stopped = ask(server, way, model=model, stop=[" w2"])

        assert (cut.text, stopped.text) == (words(3), words(2)), way
        assert cut.ending in ("max_tokens", "incomplete", "length")
        if flavour != "sglang":  # its stand-in does not say which string matched
            assert stopped.ending in ("stop_sequence", "completed", "stop")
    assert len(engine.generations) == 2 * len(WAYS)


@on_stand_ins
@pytest.mark.parametrize("flavour", [it for it in FLAVOURS if it not in CANNOT_CONTINUE])
def test_a_prefill_is_continued(server, engine, model):
    chat = [user("Count."), {"role": "assistant", "content": "So:" + words(2)}]

    texts = {way: ask(server, way, chat, model=model, max_tokens=2).text for way in WAYS}

    assert texts == dict.fromkeys(WAYS, words(2, start=2))


@on_stand_ins
@pytest.mark.parametrize("flavour", [it for it in FLAVOURS if it not in PROMPT_ONLY])
def test_a_tool_is_called(server, engine, model):
    engine.reply(call_piece(0, '{"port": "Dover"}', "timetable"))

    for way in WAYS:
        answer = ask(server, way, model=model, tools=TOOLS[dialect_of(way)])

        assert [call[1:] for call in answer.calls] == [("timetable", {"port": "Dover"})], answer


@on_stand_ins
@pytest.mark.parametrize("flavour", ["llamacpp"])
def test_llama_cpp_is_made_to_call_a_named_tool_by_being_offered_no_other(server, engine, model):
    roll, toss = ({"type": "function", "function": {"name": it}} for it in ("roll", "toss"))
    body = {"model": model, "messages": [user("Hi")], "max_tokens": 3}

    assert server.post(
        "/v1/chat/completions", body | {"tools": [roll, toss], "tool_choice": toss}
    ).ok

    offered = [tool["function"]["name"] for tool in engine.last.body["tools"]]
    assert (offered, engine.last.body["tool_choice"]) == (["toss"], "required")


@pytest.fixture(scope="module")
def real(real_llama):
    with serving(real_llama, silence_timeout=120, first_token_timeout=600) as server:
        yield server


def greedily(server, way, chat, **fields):
    greedy = {"options": {"temperature": 0}} if "ollama" in way else {"temperature": 0}
    return ask(server, way, chat, max_tokens=9, **greedy, **fields)


@pytest.mark.parametrize("way", ["anthropic", "anthropic-stream", "responses", "ollama-stream"])
def test_a_real_model_continues_a_prefill_up_to_a_stop_string(real, way):
    chat = [user("Count from 1 to 9."), {"role": "assistant", "content": "1, 2, 3,"}]

    free, stopped = greedily(real, way, chat), greedily(real, way, chat, stop=[" 6"])

    assert (free.text[:9], stopped.text) == (" 4, 5, 6,", " 4, 5,")
    if dialect_of(way) == "anthropic":
        assert (stopped.ending, stopped.whole["stop_sequence"]) == ("stop_sequence", " 6")


def test_a_real_engine_has_cached_the_chat_that_another_dialect_sent(real):
    system = "The harbour office sells tickets for the ferry. " * 3
    first = greedily(real, "ollama", "Who sells tickets?", system=system)

    anthropic = greedily(real, "anthropic", "Who sells tickets?", system=system)
    responses = greedily(real, "responses", "Who sells tickets?", system=system)

    assert first.usage[0] == anthropic.usage[0] == responses.usage[0]
    assert anthropic.whole["usage"]["cache_read_input_tokens"] == first.usage[0] - 1
    assert responses.whole["usage"]["input_tokens_details"]["cached_tokens"] == first.usage[0] - 1
    body = {"system": system, "messages": [user("Who sells tickets?")]}
    assert real.post("/v1/messages/count_tokens", body).json() == {"input_tokens": first.usage[0]}
