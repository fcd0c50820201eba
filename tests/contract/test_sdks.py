"""The real Anthropic, OpenAI, Agents and Ollama SDKs, with the URLs that docs/clients.md gives.

Each is imported where it is used: together they take seconds, in every process that collects.
"""

import asyncio
import json

import pytest

from tests.support.dialects import TOOLS, call_piece, user
from tests.support.engine import faults, tokenizer, words
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("sdks")
ALIASES = ["ferry", "tug", "barge", "yacht"]
engine, server = shared_server(
    {"system_must_be_first": True}, models={"test-model": {"aliases": ALIASES}}
)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

QUESTION, ANSWER = "When does the ferry leave?", "At noon."
SAILINGS = {"Dover": "12:00", "Calais": "14:30"}


def timetable(port):
    """Look up sailings."""
    return SAILINGS[port]


@pytest.fixture
def tool_loop(engine):
    """Scripts two calls with interleaved arguments, then the answer. Returns the check."""
    engine.reply(
        {"reasoning": "Two ports."},
        "Let me look.",
        call_piece(0, '{"port": ', "timetable"),
        call_piece(1, '{"port": ', "timetable"),
        call_piece(0, '"Dover"}'),
        call_piece(1, '"Calais"}'),
        times=1,
    )
    engine.reply("At", " noon.")

    def check(text):
        first, second = (generation.body for generation in engine.generations)
        question, turn, *results = second["messages"]
        calls = turn["tool_calls"]
        assert (text, first["messages"], question) == (ANSWER, [user(QUESTION)], user(QUESTION))
        assert (turn["reasoning"], turn["content"]) == ("Two ports.", "Let me look.")
        assert [json.loads(it["function"]["arguments"])["port"] for it in calls] == [*SAILINGS]
        assert results == [
            {"role": "tool", "tool_call_id": call["id"], "content": time}
            for call, time in zip(calls, SAILINGS.values(), strict=True)
        ]
        assert first["tools"] == second["tools"]
        assert [tool["function"]["name"] for tool in first["tools"]] == ["timetable"]

    return check


@pytest.fixture
def claude(server):
    import anthropic

    options = {"max_retries": 0, "timeout": 30, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=server.url, api_key="none", **options) as client:
        yield client


@pytest.fixture
def llama(server):
    import ollama

    with ollama.Client(server.url, timeout=30) as client:
        yield client


@both_ways
def test_anthropic_finishes_a_tool_loop(claude, tool_loop, stream):
    def say(messages):
        fields = {"model": "claude-x", "max_tokens": 64, "tools": TOOLS["anthropic"]}
        if not stream:
            return claude.messages.create(messages=messages, **fields)
        with claude.messages.stream(messages=messages, **fields) as events:
            return events.get_final_message()

    first = say([user(QUESTION)])
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": timetable(**block.input)}
        for block in first.content
        if block.type == "tool_use"
    ]
    last = say([user(QUESTION), {"role": "assistant", "content": first.content}, user(results)])

    assert (first.stop_reason, last.stop_reason) == ("tool_use", "end_turn")
    tool_loop(last.content[0].text)


@both_ways
def test_anthropics_tool_runner_finishes_by_itself(claude, tool_loop, stream):
    import anthropic

    runner = claude.beta.messages.tool_runner(
        model="test-model",
        max_tokens=64,
        messages=[user(QUESTION)],
        tools=[anthropic.beta_tool(timetable)],
        stream=stream,
    )

    tool_loop(runner.until_done().content[0].text)


def test_anthropic_pages_through_the_models_both_ways(server):
    import anthropic

    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as claude:
        page = claude.models.list(limit=2)

        assert [len(it.data) for it in page.iter_pages()] == [2, 2, 1]
        assert [model.id for model in page] == ["test-model", *ALIASES]
        earlier = claude.models.list(limit=2, before_id="barge")
        assert [model.id for model in earlier] == ["ferry", "tug", "test-model"]
        assert claude.models.retrieve("tug").display_name == "tug"


def test_anthropic_counts_tokens_and_raises_at_a_broken_stream(claude, engine):
    import anthropic

    fields = {"model": "test-model", "messages": [user(QUESTION)]}
    counted = claude.messages.count_tokens(**fields)
    assert counted.input_tokens == tokenizer.count_chat([user(QUESTION)])

    engine.reply({"reasoning": "Hm."}, "At", " noon.")
    engine.fail(faults.ErrorEvent(after=2))
    gate = engine.hold(after=1)
    with claude.messages.stream(max_tokens=9, **fields) as events:
        gate.release()
        with pytest.raises(anthropic.APIStatusError, match="The reply was cut off"):
            events.get_final_message()


@both_ways
def test_openai_finishes_a_tool_loop(server, tool_loop, stream):
    responses = server.openai().responses

    def say(items):
        fields = {"model": "test-model", "input": items, "tools": TOOLS["responses"]}
        if not stream:
            return responses.create(**fields)
        with responses.stream(**fields) as events:
            return events.get_final_response()

    first = say([user(QUESTION)])
    results = [
        {
            "type": "function_call_output",
            "call_id": item.call_id,
            "output": timetable(**json.loads(item.arguments)),
        }
        for item in first.output
        if item.type == "function_call"
    ]

    tool_loop(say([user(QUESTION), *first.output, *results]).output_text)


def test_openai_counts_tokens_and_raises_at_a_broken_stream(server, engine):
    import openai

    responses = server.openai().responses
    counted = responses.input_tokens.count(model="test-model", input=QUESTION)
    assert counted.input_tokens == tokenizer.count_chat([user(QUESTION)])

    engine.reply({"reasoning": "Hm."}, "At", " noon.")
    engine.fail(faults.ErrorEvent(after=2))
    gate = engine.hold(after=1)
    with responses.stream(model="test-model", input=QUESTION) as events:
        gate.release()
        with pytest.raises(openai.APIError, match="The reply was cut off"):
            events.get_final_response()


@both_ways
def test_an_agent_finishes_a_tool_loop(server, tool_loop, stream):
    import agents
    import openai

    agents.set_tracing_disabled(True)  # or it would send the run to OpenAI

    async def run():
        url = server.url + "/openai/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            model = agents.OpenAIResponsesModel("test-model", client)
            agent = agents.Agent("Clerk", model=model, tools=[agents.function_tool(timetable)])
            if not stream:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in result.stream_events():
                pass
            return result

    tool_loop(asyncio.run(run()).final_output)


@both_ways
def test_ollama_finishes_a_tool_loop(llama, tool_loop, stream):
    def say(messages):
        reply = llama.chat("test-model", messages, tools=[timetable], think=True, stream=stream)
        parts = [line.message for line in (reply if stream else [reply])]
        return {
            "role": "assistant",
            "content": "".join(part.content for part in parts),
            "thinking": "".join(part.thinking or "" for part in parts),
            "tool_calls": [call for part in parts for call in part.tool_calls or ()],
        }

    first = say([user(QUESTION)])
    results = [
        {"role": "tool", "tool_name": it.name, "content": timetable(**it.arguments)}
        for it in (call.function for call in first["tool_calls"])
    ]

    tool_loop(say([user(QUESTION), first, *results])["content"])


def test_ollama_discovers_generates_and_raises(llama, engine):
    import ollama

    assert [model.model for model in llama.list().models] == ["test-model", *ALIASES]
    assert list(llama.ps().models) == []
    shown = llama.show("tug")
    assert shown.modelinfo["llm-server.context_length"] == 8192
    assert shown.capabilities == ["completion", "tools", "vision"]
    assert llama.generate("tug", "Hello", options={"num_predict": 3}).response == words(3)
    with pytest.raises(ollama.ResponseError, match="test-model") as raised:
        llama.show("no-such-model")
    assert raised.value.status_code == 404

    engine.reply({"reasoning": "Hm."}, "At", " noon.")
    engine.fail(faults.ErrorEvent(after=2))
    gate = engine.hold(after=1)
    lines = llama.chat("tug", [user(QUESTION)], stream=True)
    assert next(lines).message.thinking == "Hm."
    gate.release()
    with pytest.raises(ollama.ResponseError, match="The reply was cut off"):
        list(lines)
