"""What the Anthropic, Responses and Ollama dialects send to the engine, and make of its reply."""

import json

import pytest

from tests.support.clients import generate
from tests.support.dialects import (
    DIALECTS,
    PATHS,
    SCHEMA,
    TIMETABLE,
    TOOLS,
    WAYS,
    Exchange,
    ask,
    call_piece,
    dialect_of,
    start,
    user,
)
from tests.support.engine import tokenizer, words
from tests.support.engine.generation import Generation
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("dialect_chats")
engine, server = shared_server({"system_must_be_first": True, "length": 4})
each_way = pytest.mark.parametrize("way", WAYS)
each_dialect = pytest.mark.parametrize("way", DIALECTS)

PICTURE = "data:image/jpeg;base64,/9j/4AAQ"
IMAGES = {
    "anthropic": {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/jpeg", "data": "/9j/4AAQ"},
    },
    "responses": {"type": "input_image", "image_url": PICTURE},
}
IMAGE = {"type": "image_url", "image_url": {"url": PICTURE}}
SYSTEM = {"role": "system", "content": "Be brief."}
INTERLEAVED = (
    call_piece(0, '{"port":', "timetable"),
    call_piece(1, '{"port":', "timetable"),
    call_piece(1, '"Tromsø"}'),
    call_piece(0, '"Dover"}'),
)


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def text(content):
    return {"type": "text", "text": content}


def results(way, outputs):
    """`outputs` by call id, as the messages that give them."""
    pairs = outputs.items()
    if dialect_of(way) == "anthropic":
        return [
            user([{"type": "tool_result", "tool_use_id": at, "content": it} for at, it in pairs])
        ]
    if dialect_of(way) == "responses":
        return [{"type": "function_call_output", "call_id": at, "output": it} for at, it in pairs]
    return [{"role": "tool", "tool_call_id": at, "content": it} for at, it in pairs]


def sent_call(number, port):
    function = {"name": "timetable", "arguments": f'{{"port": "{port}"}}'}
    return {"id": f"call_{number}", "type": "function", "function": function}


@each_way
def test_a_plain_reply_has_its_text_ending_and_usage(server, way):
    endings = {
        "anthropic": ("end_turn", "max_tokens"),
        "responses": ("completed", "incomplete"),
        "ollama": ("stop", "length"),
    }
    whole, cut = ask(server, way, model="unknown"), ask(server, way, max_tokens=2)

    assert (whole.text, cut.text) == (words(4), words(2))
    assert (whole.ending, cut.ending) == endings[dialect_of(way)]
    assert whole.usage == (tokenizer.count_chat([user("Hello")]), 4)
    if dialect_of(way) == "responses":
        assert cut.whole["incomplete_details"] == {"reason": "max_output_tokens"}
        assert cut.whole["output"][0]["status"] == "incomplete"


@each_way
def test_a_chat_reaches_the_engine_as_the_same_messages_turn_after_turn(server, engine, way):
    engine.reply(
        {"reasoning": "Two"}, {"reasoning": " ports."}, "Look", "ing.", *INTERLEAVED, times=1
    )
    engine.reply("At noon.")
    fields = {"system": "Be brief.", "tools": TOOLS[dialect_of(way)]}

    history = [user("When?")]
    calling = ask(server, way, history, **fields)
    history += calling.turn + results(way, {"call_0": "12:00", "call_1": "14:30"})
    history += [*ask(server, way, history, **fields).turn, user("Thanks.")]
    ask(server, way, history, **fields)

    assert (calling.reasoning, calling.text) == ("Two ports.", "Looking.")
    assert calling.calls == [
        ("call_0", "timetable", {"port": "Dover"}),
        ("call_1", "timetable", {"port": "Tromsø"}),
    ]
    thought = {"reasoning": "Two ports.", "reasoning_content": "Two ports."}
    chat = [
        SYSTEM,
        user("When?"),
        assistant(
            "Looking.", **thought, tool_calls=[sent_call(0, "Dover"), sent_call(1, "Tromsø")]
        ),
        *results("ollama", {"call_0": "12:00", "call_1": "14:30"}),
        assistant("At noon."),
        user("Thanks."),
    ]
    generate(server, "chat", messages=chat, tools=TOOLS["ollama"])  # and OpenAI's own dialect
    bodies = [generation.body for generation in engine.generations]
    assert [body["messages"] for body in bodies] == [chat[:2], chat[:5], chat, chat]
    assert {json.dumps(body["tools"]) for body in bodies} == {json.dumps(TOOLS["ollama"])}


@each_dialect
def test_text_on_both_sides_of_a_call_goes_back_as_it_was_written(server, engine, way):
    engine.reply("One,", call_piece(0, '{"port": "Dover"}', "timetable"), " two.", times=1)
    turn = ask(server, way, tools=TOOLS[way]).turn

    ask(server, way, [user("Hello"), *turn, *results(way, {"call_0": "12:00"})])

    assert engine.last.body["messages"][1]["content"] == "One, two."


@each_dialect
def test_a_reply_of_mere_reasoning_leaves_the_turns_alternating(server, engine, way):
    engine.reply({"reasoning": "Hm"}, times=1)
    turn = ask(server, way, max_tokens=1).turn

    ask(server, way, [user("Hello"), *turn, user("Go on.")])

    assert engine.last.body["messages"] == [user("Hello\n\nGo on.")]


@each_dialect
def test_a_late_system_message_joins_the_users_turn(server, engine, way):
    ask(server, way, [SYSTEM, SYSTEM, user("One"), assistant("Two"), SYSTEM, user("Three")])

    assert engine.last.body["messages"] == [
        {"role": "system", "content": "Be brief.\n\nBe brief."},
        *(user("One"), assistant("Two"), user("Be brief.\n\nThree")),
    ]


@each_dialect
def test_an_image_arrives_with_its_type(server, engine, way):
    message = {
        "anthropic": user([text("What?"), IMAGES["anthropic"]]),
        "responses": user([{"type": "input_text", "text": "What?"}, IMAGES["responses"]]),
        "ollama": user("What?") | {"images": ["/9j/4AAQ"]},
    }[way]

    ask(server, way, [message])

    assert engine.last.body["messages"] == [user([text("What?"), IMAGE])]


@pytest.mark.parametrize("way", IMAGES)
def test_an_image_in_a_result_follows_all_the_results(server, engine, way):
    engine.reply(*INTERLEAVED, times=1)
    turn = ask(server, way, tools=TOOLS[way]).turn

    ask(server, way, [user("Hi"), *turn, *results(way, {"call_0": [IMAGES[way]], "call_1": "No"})])

    given = results("ollama", {"call_0": "", "call_1": "No"})
    assert engine.last.body["messages"][2:] == [*given, user([IMAGE])]


@each_way
def test_a_last_message_of_the_assistants_is_continued(server, engine, way):
    answer = ask(server, way, [user("Count."), assistant("So:" + words(2))])

    assert answer.text == words(2, start=2)
    assert engine.last.prompt.endswith("assistant:\nSo:" + words(2))


@each_way
def test_a_stop_string_ends_the_reply(server, way):
    answer = ask(server, way, stop=["never", "1 w"])

    assert answer.text == " w0 w"
    if dialect_of(way) == "anthropic":
        assert (answer.ending, answer.whole["stop_sequence"]) == ("stop_sequence", "1 w")


@pytest.mark.parametrize("way", [way for way in WAYS if "ollama" not in way])
def test_cached_tokens_of_a_repeated_prompt_are_reported(server, monkeypatch, way):
    usage = {"prompt_tokens": 100, "completion_tokens": 4, "total_tokens": 104}
    usage["prompt_tokens_details"] = {"cached_tokens": 64}
    monkeypatch.setattr(Generation, "usage", lambda *_, **__: usage)

    ask(server, way)
    shown = ask(server, way).whole["usage"]

    if dialect_of(way) == "anthropic":
        assert (shown["input_tokens"], shown["cache_read_input_tokens"]) == (36, 64)
    else:
        assert (shown["input_tokens"], shown["input_tokens_details"]["cached_tokens"]) == (100, 64)


@each_way
def test_a_call_that_is_cut_short_is_not_given_to_be_run(server, engine, way):
    engine.reply(call_piece(0, '{"port": "Do', "timetable"), call_piece(0, 'ver"}'))

    answer = ask(server, way, max_tokens=1, tools=TOOLS[dialect_of(way)])

    assert answer.ending in ("max_tokens", "incomplete", "length")
    assert dialect_of(way) == "anthropic" or answer.calls == []  # its clients go by the ending


@each_way
def test_a_call_with_no_arguments_is_whole(server, engine, way):
    engine.reply(call_piece(0, "", "timetable"), call_piece(1, '{"port": "Dover"}', "timetable"))

    answer = ask(server, way, tools=TOOLS[dialect_of(way)])

    assert sorted(answer.calls) == [
        ("call_0", "timetable", {}),
        ("call_1", "timetable", {"port": "Dover"}),
    ]
    assert answer.ending in ("tool_use", "completed", "stop")


@each_dialect
@pytest.mark.parametrize("depth", [300, 1000])
def test_arguments_nested_beyond_reason_count_as_broken(server, engine, way, depth):
    deep = f'{{"port": {"[" * depth}{"]" * depth}}}'
    engine.reply(call_piece(0, deep, "timetable"), times=1)
    assert server.post(PATHS[way], body(way, tools=TOOLS[way])).status_code == 200

    call = {"name": "timetable", "arguments": deep}
    turn = {
        "responses": {"type": "function_call", "call_id": "call_0", **call},
        "ollama": assistant("", tool_calls=[{"id": "call_0", "function": call}]),
    }.get(way)
    if turn:
        assert ask(server, way, [user("Hi"), turn, *results(way, {"call_0": "?"})]).status == 200
        assert engine.last.body["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"


FORCED = {"tool_choice": {"type": "function", "function": {"name": "timetable"}}}
MATCHING = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
}
ANY_JSON = {"response_format": {"type": "json_object"}}
THINKING = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}
NOT_THINKING = {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}
SAMPLERS = {"temperature": 0.5, "top_k": 7}
WISHES = [
    ("anthropic", {"tool_choice": {"type": "tool", "name": "timetable"}}, FORCED),
    ("anthropic", {"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
    (
        "anthropic",
        {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        {"tool_choice": "required", "parallel_tool_calls": False},
    ),
    ("anthropic", {"output_config": {"format": {"schema": SCHEMA}}}, MATCHING),
    (
        "anthropic",
        {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
        THINKING | {"reasoning_effort": "max"},
    ),
    ("anthropic", {"thinking": {"type": "disabled"}}, NOT_THINKING),
    ("anthropic", SAMPLERS, SAMPLERS),
    ("responses", {"tool_choice": {"type": "function", "name": "timetable"}}, FORCED),
    ("responses", {"tool_choice": "required"}, {"tool_choice": "required"}),
    ("responses", {"parallel_tool_calls": False}, {"parallel_tool_calls": False}),
    ("responses", {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}, MATCHING),
    ("responses", {"text": {"format": {"type": "json_object"}}}, ANY_JSON),
    ("responses", {"reasoning": {"effort": "none"}}, NOT_THINKING),
    ("responses", SAMPLERS, SAMPLERS),
    ("ollama", {"format": SCHEMA}, MATCHING),
    ("ollama", {"format": "json"}, ANY_JSON),
    ("ollama", {"think": "low"}, THINKING | {"reasoning_effort": "low"}),
    ("ollama", {"think": False}, NOT_THINKING),
    (
        "ollama",
        {"options": SAMPLERS | {"repeat_penalty": 1.2, "num_ctx": 2, "num_predict": -1}},
        SAMPLERS | {"repetition_penalty": 1.2},
    ),
]


@pytest.mark.parametrize(("way", "fields", "expected"), WISHES)
def test_a_wish_reaches_the_engine_in_its_words(server, engine, way, fields, expected):
    assert ask(server, way, tools=TOOLS[way], **fields).text == words(4)

    assert {name: engine.last.body.get(name) for name in expected} == expected


def test_claude_codes_billing_line_never_reaches_the_engine(server, engine):
    for system in (
        [text("x-anthropic-billing-header: cch=1;"), text("Be brief.")],
        "x-anthropic-billing-header: cch=2;\n\nBe brief.",
    ):
        assert ask(server, "anthropic", system=system, max_tokens=32000).status == 200

    assert [it.body["messages"] for it in engine.generations] == [[SYSTEM, user("Hello")]] * 2


def test_message_start_has_an_estimate_of_the_prompt(server):
    answer = ask(server, "anthropic-stream", "The ferry leaves at noon. " * 100)

    estimate = answer.events[0]["message"]["usage"]["input_tokens"]
    assert answer.usage[0] / 2 < estimate < answer.usage[0] * 2


@pytest.mark.parametrize("way", ["responses", "responses-stream"])
def test_namespaced_and_custom_tools_go_out_flat_and_come_back_as_they_were(server, engine, way):
    tools = [
        {"type": "namespace", "name": "port", "tools": [{"type": "function", **TIMETABLE}]},
        {"type": "custom", "name": "patch"},
        {"type": "web_search"},
    ]
    engine.reply(call_piece(0, "{}", "port__timetable"), call_piece(1, '{"input": "+a"}', "patch"))

    inner, custom = ask(server, way, tools=tools).turn
    ask(server, way, [user("Hi"), inner, custom, *results(way, {"call_0": "", "call_1": ""})])

    assert (inner["namespace"], inner["name"]) == ("port", "timetable")
    assert (custom["type"], custom["input"]) == ("custom_tool_call", "+a")
    offered = [tool["function"]["name"] for tool in engine.generations[0].body["tools"]]
    assert offered == ["port__timetable", "patch"]
    assert [call["function"] for call in engine.last.body["messages"][1]["tool_calls"]] == [
        {"name": "port__timetable", "arguments": "{}"},
        {"name": "patch", "arguments": '{"input": "+a"}'},
    ]


def test_ollamas_results_find_their_calls_by_name_and_order(server, engine):
    calls = [{"function": {"name": name}} for name in ("tide", "wind", "tide")]
    given = [{"role": "tool", "tool_name": it, "content": it} for it in ("wind", "tide", "tide")]

    ask(server, "ollama", [user("Hi"), assistant("", tool_calls=calls), *given])

    _, turn, *answers = engine.last.body["messages"]
    first, second, third = (call["id"] for call in turn["tool_calls"])
    assert [answer["tool_call_id"] for answer in answers] == [second, first, third]
    assert len({first, second, third}) == 3


def test_ollama_writes_one_line_a_chunk_even_to_a_reader_that_lags(server, engine):
    engine.reply(length=3000)

    with start(server, "ollama-stream", max_tokens=3000) as exchange:
        server.wait_idle()
        answer = exchange.finish()  # which checks each chunk

    assert (answer.text, answer.usage[1]) == (words(3000), 3000)
    durations = [value for name, value in answer.whole.items() if name.endswith("duration")]
    assert [type(value) for value in durations if value > 0] == [int] * 4


def test_ollamas_generate_streams_by_default_and_uses_the_template_unless_raw(server, engine):
    def generated(**fields):
        return Exchange(server, "ollama", "/api/generate", fields).finish()

    templated, raw = generated(prompt="Hi", system="Be brief."), generated(prompt="Hi", raw=True)
    loading = generated(model="test-model")

    assert (templated.text, raw.text, loading.ending) == (words(4), words(4), "load")
    assert raw.headers["Content-Type"] == "application/x-ndjson"
    assert engine.prompts == [tokenizer.apply_template([SYSTEM, user("Hi")]), "Hi"]


def body(way, **fields):
    name = "input" if way == "responses" else "messages"
    return {name: [user("Hello")], "stream": False} | fields


def of_blocks(*blocks, role="user"):
    return {"messages": [{"role": role, "content": list(blocks)}]}


LINK = "https://pictures.invalid/a.png"
BAD = [
    ("anthropic", {"messages": []}, "messages"),
    ("anthropic", {"messages": [{"role": "robot", "content": "Hi"}]}, "messages.0.role"),
    ("anthropic", {"messages": [assistant("")]}, "nothing to answer"),
    ("anthropic", {"max_tokens": "many"}, "max_tokens"),
    ("anthropic", {"stop_sequences": [1]}, "stop_sequences"),
    ("anthropic", {"tools": [{"input_schema": SCHEMA}]}, "name"),
    ("anthropic", {"tools": TOOLS["anthropic"], "tool_choice": {"type": "tool"}}, "tool_choice"),
    (
        "anthropic",
        {"tools": TOOLS["anthropic"], "tool_choice": {"type": "tool", "name": "tide"}},
        "tide",
    ),
    ("anthropic", of_blocks({"type": "text"}), "text"),
    ("anthropic", of_blocks({"type": "image"}), "source"),
    ("anthropic", of_blocks({"type": "image", "source": {"type": "url", "url": LINK}}), "data:"),
    ("anthropic", of_blocks({"type": "document", "source": {"type": "base64"}}), "plain text"),
    ("anthropic", of_blocks({"type": "tool_result"}), "tool_use_id"),
    ("anthropic", of_blocks({"type": "tool_use", "id": "a"}, role="assistant"), "name"),
    ("responses", {"input": None}, "input is required"),
    ("responses", {"input": []}, "nothing to answer"),
    ("responses", {"input": [{"content": "Hi"}]}, "role"),
    ("responses", {"input": [{"type": "function_call", "name": "a"}]}, "call_id"),
    ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
    ("responses", {"input": [user([{"type": "input_file"}])]}, "input_file"),
    ("responses", {"input": [user([{"type": "input_image", "image_url": LINK}])]}, "data:"),
    ("responses", {"conversation": "conv_1"}, "conversation"),
    ("responses", {"background": True}, "background"),
    ("responses", {"tools": [{"type": "function"}]}, "name"),
    (
        "responses",
        {"tools": TOOLS["responses"], "tool_choice": {"type": "function"}},
        "tool_choice",
    ),
    (
        "responses",
        {"tools": TOOLS["responses"], "tool_choice": {"type": "function", "name": "tide"}},
        "tide",
    ),
    ("responses", {"text": {"format": {"type": "yaml"}}}, "text.format.type"),
    ("ollama", {"messages": [{"content": "Hi"}]}, "messages.0.role"),
    ("ollama", {"messages": [user("Hi") | {"images": [1]}]}, "messages.0.images"),
    ("ollama", {"options": {"temperature": "hot"}}, "options.temperature"),
    ("ollama", {"tools": [{"type": "function"}]}, "tools.0.function"),
    ("ollama", {"format": "yaml"}, "format"),
]


@pytest.mark.parametrize(("way", "fields", "cause"), BAD)
def test_bad_input_gets_a_400_that_names_the_cause(server, engine, way, fields, cause):
    answer = Exchange(server, way, PATHS[way], body(way, **fields)).finish()

    assert (answer.status, engine.generations) == (400, [])
    assert cause in answer.error


def with_each_value_replaced(value, odd):
    yield odd
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from (value | {name: it} for it in with_each_value_replaced(inner, odd))
    elif isinstance(value, list):
        for at, inner in enumerate(value):
            changed = with_each_value_replaced(inner, odd)
            yield from ([*value[:at], it, *value[at + 1 :]] for it in changed)


@each_dialect
def test_no_value_of_the_wrong_type_gets_a_500(server, engine, way):
    engine.reply({"reasoning": "Hm."}, "So.", call_piece(0, "{}", "timetable"))
    history = [user("Hi"), *ask(server, way).turn, *results(way, {"call_0": "12:00"})]
    name = "input" if way == "responses" else "messages"
    whole = body(way, **{name: history, "tools": TOOLS[way]})

    for odd in (None, 7, "", [], {}):
        for changed in with_each_value_replaced(whole, odd):
            response = server.post(PATHS[way], data=json.dumps(changed))
            assert response.status_code in (200, 400), (changed, response.text)
