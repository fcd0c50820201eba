"""OpenAI's chats in Ollama's own shapes, there and back."""

import json

import pytest

from tests.support.clients import generate, wait_until
from tests.support.engine import words
from tests.support.sharing import shared_server

MODELS = {
    "able": {"capabilities": ["completion", "tools", "thinking", "vision"]},
    "plain": {"capabilities": ["completion"], "num_ctx": 512},
    "gpt-oss": {"trained_context": 1024},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in ("tide", "wind")
]
SCHEMA = {"type": "object", "properties": {"height": {"type": "number"}}}

pytestmark = pytest.mark.xdist_group("ollama")
engine, server = shared_server(
    {"flavour": "ollama", "quirks": {"models": MODELS}}, allowed_media_hosts=["example.org"]
)


@pytest.fixture
def sent(server, engine):
    def sent(api="chat", model="able", **fields):
        result = generate(server, api, model=model, **fields)
        assert result.text == words(5), result
        return engine.last.body

    return sent


def call(name, arguments, id_):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def with_image(url="data:image/png;base64,aGk="):
    parts = [{"type": "text", "text": "See?"}, {"type": "image_url", "image_url": {"url": url}}]
    return [{"role": "user", "content": parts}]


def test_a_context_is_assumed_until_a_loaded_model_shows_the_default(make_server, make_engine):
    engine = make_engine("ollama", quirks={"models": MODELS | {"other": {}}})
    server = make_server(engine.entry(mode=None), probe_interval=0.1)

    def contexts():
        return [it["max_model_len"] for it in server.get("/v1/models").json()["data"]]

    assert contexts() == [4096, 512, 1024, 4096]
    assert generate(server, model="able").text == words(5)
    wait_until(lambda: contexts() == [8192, 512, 1024, 8192])
    assert "num_ctx" not in engine.last.body["options"]


def test_a_configured_context_is_asked_for(make_server, make_engine):
    engine = make_engine("ollama")

    assert generate(make_server(engine.entry(context_size=9000))).text == words(5)

    assert engine.last.body["options"]["num_ctx"] == 9000


def test_a_story_stays_raw_and_only_we_cut_it(sent, engine):
    sent("kobold", "plain", prompt="a b c d " * 900 + "The end", memory="A tale.\n")

    assert engine.last.prompt.startswith("A tale.\n")
    assert engine.last.prompt.endswith("a b c d The end")
    assert engine.last.prompt == engine.last.body["prompt"]


def test_tool_calls_come_back_in_openais_shape(server, engine):
    from openai.lib.streaming.chat import ChatCompletionStreamState  # slow to import

    made = [call("tide", '{"port":"Hull"}', "one"), call("wind", "{}", "two")]
    engine.reply(*({"tool_calls": [it | {"index": at}]} for at, it in enumerate(made)))
    asked = {"model": "able", "messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS}
    completions = server.openai().chat.completions

    whole = completions.create(**asked).choices[0]
    state = ChatCompletionStreamState()
    for chunk in completions.create(stream=True, **asked):
        state.handle_chunk(chunk)
    streamed = state.get_final_completion().choices[0]

    for choice in (whole, streamed):
        calls = choice.message.tool_calls
        assert [(it.id, it.function.name, json.loads(it.function.arguments)) for it in calls] == [
            ("one", "tide", {"port": "Hull"}),
            ("two", "wind", {}),
        ]
        assert choice.finish_reason == "tool_calls"
    assert engine.last.body["tools"] == TOOLS


def test_earlier_calls_results_and_reasoning_go_in_ollamas_shape(sent):
    calls = [call("tide", '{"port": "Hull"}', "one"), call("wind", "{broken", "two")]
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "tool_calls": calls, "reasoning_content": "Hm."},
        {"role": "tool", "tool_call_id": "one", "content": "High"},
    ]

    assert sent(messages=messages, tools=TOOLS)["messages"] == [
        {"role": "user", "content": "Hi"},
        {
            "role": "assistant",
            "content": "",
            "thinking": "Hm.",
            "tool_calls": [
                {"id": "one", "function": {"name": "tide", "arguments": {"port": "Hull"}}},
                {"id": "two", "function": {"name": "wind", "arguments": {}}},
            ],
        },
        {"role": "tool", "content": "High", "tool_call_id": "one", "tool_name": "tide"},
    ]


@pytest.mark.parametrize(
    ("choice", "offered"),
    [("required", TOOLS), ("none", None), ({"function": {"name": "wind"}}, TOOLS[1:])],
)
def test_tool_choice_decides_what_is_offered(sent, choice, offered):
    assert sent(tools=TOOLS, tool_choice=choice).get("tools") == offered


def test_an_image_goes_as_bare_base64(sent):
    assert sent(messages=with_image())["messages"] == [
        {"role": "user", "content": "See?", "images": ["aGk="]}
    ]


@pytest.mark.parametrize(
    ("model", "fields", "reason"),
    [
        ("plain", {"messages": with_image()}, "does not support images"),
        ("plain", {"tools": TOOLS}, "does not support tool calls"),
        ("able", {"messages": with_image("https://example.org/a.png")}, "data: URLs"),
        ("able", {"messages": with_image("data:image/png;base64,???")}, "illegal base64"),
        ("able", {"json_schema": {"type": "banana"}}, "invalid JSON schema"),
        ("able", {"n": 2}, "several replies"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_reason(server, engine, model, fields, reason):
    result = generate(server, "chat", model=model, **fields)

    assert (result.status, engine.generations) == (400, [])
    assert reason in result.error


def test_one_models_lack_of_tools_is_not_held_against_another(make_server, make_engine):
    able, plain = MODELS["able"], MODELS["plain"]
    mixed = make_engine("ollama", quirks={"models": {"a": able, "b": plain}})
    toolless = make_engine("ollama", quirks={"models": {"a": plain}})
    server = make_server(toolless, mixed)
    wait_until(lambda: server.log().count("is up") == 2)
    assert generate(server, "chat", model="b", tools=TOOLS).status == 400

    for _ in range(2):
        assert generate(server, "chat", model="a", tools=TOOLS).text == words(5)

    assert [it for it in toolless.requests if it.route == "/api/chat"] == []


@pytest.mark.parametrize(
    ("model", "fields", "think"),
    [
        ("able", {}, None),
        ("able", {"reasoning_effort": "high"}, True),
        ("able", {"reasoning_effort": "none"}, False),
        ("able", {"chat_template_kwargs": {"enable_thinking": False}}, False),
        ("gpt-oss", {"reasoning_effort": "low"}, "low"),
        ("plain", {"reasoning_effort": "high"}, None),
    ],
)
def test_thinking_is_asked_of_models_that_can(sent, model, fields, think):
    assert sent(model=model, **fields).get("think") == think


def test_thinking_comes_back_as_reasoning_which_no_stop_string_ends(server, engine):
    engine.reply({"reasoning": "Ann: hm"}, "Yes.", "Ann:", "No.")

    result = generate(server, "chat", model="able", stop=["Ann:"])

    message = result.body["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("Ann: hm", "Yes.")


def test_a_chat_ends_at_its_stop_string_without_waiting_for_more(server, engine):
    engine.reply("Yes.", "Ann:", "No.")
    engine.hold(after=2)

    assert generate(server, "chat", model="able", stop=["Ann:"]).text == "Yes."
    wait_until(lambda: engine.cancelled)


@pytest.mark.parametrize(
    ("fields", "shape"),
    [
        ({"response_format": {"type": "text"}}, None),
        ({"response_format": {"type": "json_object"}}, "json"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, SCHEMA),
        ({"json_schema": SCHEMA}, SCHEMA),
    ],
)
def test_a_format_goes_as_ollamas(sent, fields, shape):
    assert sent(**fields).get("format") == shape


def test_logprobs_come_in_each_routes_shape(server):
    client, asked = server.openai(), {"model": "able", "max_tokens": 2}
    messages = [{"role": "user", "content": "Hi"}]

    chat = client.chat.completions.create(messages=messages, logprobs=True, **asked)
    completion = client.completions.create(prompt="Hi", logprobs=2, **asked)

    scores = completion.choices[0].logprobs
    assert [it.token for it in chat.choices[0].logprobs.content] == scores.tokens == [" w0", " w1"]
    assert ([len(it) for it in scores.top_logprobs], scores.text_offset) == ([2, 2], [0, 3])
