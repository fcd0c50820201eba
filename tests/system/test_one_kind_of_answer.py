"""Every engine of a pool gives the same kind of answer, and takes the same requests."""

import json
import re

import pytest

from tests.support.dialects import PATHS, TIMETABLE, TOOLS, ask, call_piece, user
from tests.support.engine import faults, words

MODES = ("vllm", "llamacpp", "sglang", "tabbyapi", "koboldcpp", "ollama", "openai")
SIGNED = {"extra_content": {"google": {"thought_signature": "c2ln/+=="}}}
PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": "JQ=="},
}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iV=="}}


@pytest.fixture
def pool(make_server, make_engine):
    """Each engine's model is named after its mode."""
    engines = {mode: make_engine(mode, model=f"{mode}:latest") for mode in MODES}
    return make_server(*(engine.entry(serve_as=mode) for mode, engine in engines.items())), engines


def refusing(engine, objection):
    """Has the engine refuse each request for which `objection(body)` gives words."""
    route = next(name for name in engine.routes if name[1].endswith("/chat/completions"))
    serve = engine.routes[route]

    def judged(request, connection):
        if said := objection(request.body):
            return connection.respond(400, {"error": {"message": said}})
        return serve(request, connection)

    engine.routes[route] = judged
    return lambda: sum(request.path == route[1] for request in engine.requests)


def loop(*ids, arguments="{}"):
    function = {"name": "timetable", "arguments": arguments}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in ids]
    results = [{"role": "tool", "tool_call_id": call_id, "content": "At 9."} for call_id in ids]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *results]


def with_result(*blocks):
    use = {"type": "tool_use", "id": "1", "name": "timetable", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": list(blocks)}
    return [user("Read it."), {"role": "assistant", "content": [use]}, user([result])]


@pytest.mark.parametrize(
    "pieces",
    [
        [{"reasoning": "Hm."}, "Yes."],
        [{"reasoning_content": "Hm."}, "\n\nYes."],
        ["<think>Hm.</think>Yes."],
        ["\n<th", "ink>", "Hm", ".</", "think", ">\n", "\n", "Yes."],
    ],
)
def test_reasoning_is_apart_however_the_engine_sends_it(server, engine, pieces):
    engine.reply(*pieces)

    for way in (*PATHS, *(f"{dialect}-stream" for dialect in PATHS)):
        answer = ask(server, way, stop=["Hm"])
        assert (answer.reasoning, answer.text) == ("Hm.", "Yes."), way


def test_think_tags_further_on_and_in_raw_prompts_are_text(server, engine):
    engine.reply("<think>", "Hm.", "</think>", when="raw")
    engine.reply("<", "b>", "<think>", "Hm.", "</think>", when="chat")

    assert ask(server, "chat-stream", "chat").text == "<b><think>Hm.</think>"
    raw = server.post("/v1/completions", {"prompt": "raw"}).json()
    assert raw["choices"][0]["text"] == "<think>Hm.</think>"


SPELLINGS = [
    ("chat", {"reasoning_effort": "none"}),
    ("chat", {"reasoning": {"effort": "none"}}),
    ("chat", {"reasoning": {"enabled": False}}),
    ("chat", {"thinking": {"type": "disabled"}}),
    ("chat", {"think": False}),
    ("chat", {"enable_thinking": False}),
    ("chat", {"chat_template_kwargs": {"enable_thinking": False}}),
    ("chat", {"chat_template_kwargs": {"thinking": False}}),
    ("anthropic", {"thinking": {"type": "disabled"}}),
    ("responses", {"reasoning": {"effort": "none"}}),
    ("ollama", {"think": False}),
    ("ollama", {"think": "false"}),
    ("chat", {"reasoning_effort": "off"}),
    ("chat", {"thinking": "disabled"}),
    ("chat", {"chat_template_kwargs": {"enable_thinking": "false"}}),
    ("chat", {"reasoning": {"exclude": True}, "think": False}),
]
OFF = {"ollama": '"think": false', "openai": '"reasoning_effort": "none"'}


def test_every_spelling_switches_thinking_off_on_every_engine(pool):
    server, engines = pool

    for mode, engine in engines.items():
        for dialect, fields in SPELLINGS:
            assert ask(server, dialect, model=mode, **fields).status == 200
            assert OFF.get(mode, '"enable_thinking": false') in json.dumps(engine.last.body), fields
    shown = server.post("/api/show", {"model": "ollama"}).json()
    assert "thinking" in shown["capabilities"]


def test_a_budget_is_passed_on_or_becomes_an_effort(pool):
    server, engines = pool
    thinking = {"type": "enabled", "budget_tokens": 1024}
    expected = {
        "vllm": ("thinking_token_budget", 1024),
        "llamacpp": ("thinking_budget_tokens", 1024),
    }

    for mode in ("vllm", "llamacpp", "sglang", "openai"):
        engines[mode].reply("Yes.")
        ask(server, "anthropic", model=mode, thinking=thinking, max_tokens=2000)
        name, value = expected.get(mode, ("reasoning_effort", "low"))
        assert engines[mode].last.body[name] == value


def test_only_an_explicit_budget_is_refused_where_the_engine_has_none(server, engine):
    refusing(
        engine, lambda body: "thinking_token_budget" in body and "thinking_token_budget is set"
    )
    thinking = {"type": "enabled", "budget_tokens": 5}

    assert ask(server, "anthropic", thinking=thinking).status == 200
    assert "thinking_token_budget" in ask(server, "chat", thinking_token_budget=5).error


def test_an_effort_is_served_as_asked_or_as_the_nearest_and_that_is_remembered(server, engine):
    def objection(body):
        return (
            body["reasoning_effort"] not in ("low", "medium", "xhigh")
            and "Unexpected reasoning effort."
        )

    calls = refusing(engine, objection)

    for asked, served in (
        ("high", "medium"),
        ("xhigh", "xhigh"),
        ("max", "xhigh"),
        ("minimal", "low"),
    ):
        assert ask(server, "responses", reasoning={"effort": asked}).status == 200
        before = calls()
        ask(server, "chat", reasoning_effort=asked)
        assert (engine.last.body["reasoning_effort"], calls() - before) == (served, 1)


@pytest.mark.parametrize(
    "earlier",
    [
        {"content": "Yes.", "reasoning": "Hm."},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]},
    ],
)
def test_a_historys_reasoning_goes_in_the_engines_own_field(pool, earlier):
    server, engines = pool
    messages = [user("Is it?"), {"role": "assistant"} | earlier, user("Sure?")]

    for mode, engine in engines.items():
        assert ask(server, "chat", messages, model=mode).status == 200
        field = {"ollama": "thinking", "vllm": "reasoning"}.get(mode, "reasoning_content")
        assert engine.last.body["messages"][1][field] == "Hm."


def test_reasoning_is_left_out_for_an_api_that_takes_none(make_server, make_engine):
    engine = make_engine("openai")
    refusing(
        engine,
        lambda body: (
            (found := re.search(r"reasoning\w*", str(body)))
            and f"property '{found[0]}' is unsupported"
        ),
    )
    messages = [
        user("Is it?"),
        {"role": "assistant", "content": "Yes.", "reasoning": "Hm."},
        user("So?"),
    ]

    assert ask(make_server(engine), "chat", messages).text == words(20)


def test_a_strict_template_gets_a_history_that_stays_the_same_from_turn_to_turn(server, engine):
    def objection(body):
        roles = " ".join(message["role"] for message in body["messages"])
        ids = [message["tool_call_id"] for message in body["messages"] if "tool_call_id" in message]
        if not all(re.fullmatch("[A-Za-z0-9]{9}", call_id) for call_id in ids):
            return "Tool call IDs should be alphanumeric strings with length 9!"
        return "tool user" in roles and "Unexpected role 'user' after role 'tool'"

    calls = refusing(engine, objection)
    first = [user("When?"), *loop("toolu_long_1", "toolu_long_2", arguments=""), user("And back?")]

    assert ask(server, "chat", first).status == 200
    sent = engine.last.body["messages"]
    assert ask(server, "chat", first + loop("toolu_long_1")).status == 200

    later = engine.last.body["messages"]
    made = [call for message in later for call in message.get("tool_calls", ())]
    assert (later[: len(sent)], calls()) == (sent, 4)
    assert [call["id"] for call in made] == [
        m["tool_call_id"] for m in later if m["role"] == "tool"
    ]
    assert len({call["id"] for call in made}) == 3
    assert {call["function"]["arguments"] for call in made} == {"{}"}


@pytest.mark.parametrize("dialect", ["anthropic", "responses", "chat"])
def test_a_calls_signature_comes_back_and_its_id_is_not_given_twice(server, engine, dialect):
    engine.reply({"tool_calls": [call_piece(0, "{}", "timetable")["tool_calls"][0] | SIGNED]})
    first = ask(server, dialect, tools=TOOLS[dialect])
    ((call_id, _, _),) = first.calls
    result = {
        "anthropic": user([{"type": "tool_result", "tool_use_id": call_id, "content": "At 9."}]),
        "responses": {"type": "function_call_output", "call_id": call_id, "output": "At 9."},
        "chat": {"role": "tool", "tool_call_id": call_id, "content": "At 9."},
    }[dialect]

    second = ask(server, dialect, [user("Hello"), *first.turn, result], tools=TOOLS[dialect])

    _, called, answered = engine.last.body["messages"]
    assert called["tool_calls"][0]["extra_content"] == SIGNED["extra_content"]
    assert called["tool_calls"][0]["id"] == answered["tool_call_id"] == "call_0"
    assert re.fullmatch(r"[\w-]+", call_id)
    assert second.calls[0][0] != call_id


def test_a_tools_schema_is_fitted_to_the_engine(pool):
    server, engines = pool
    properties = {
        "pattern": {"type": "string", "pattern": "[a-z]+", "maxLength": 524288},
        "code": {"type": "string", "pattern": "^[A-Z]{3}$", "maxLength": 3},
        "anything": True,
    }
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}
    ]

    def sent_to(mode):
        assert ask(server, "chat", model=mode, tools=tools).status == 200
        return engines[mode].last.body["tools"][0]["function"]

    assert sent_to("vllm") == tools[0]["function"]
    assert sent_to("tabbyapi")["description"] == ""
    assert sent_to("ollama")["parameters"]["properties"] == properties | {"anything": {}}
    assert sent_to("llamacpp")["parameters"]["properties"] == properties | {
        "pattern": {"type": "string", "description": "(maxLength: 524288, pattern: [a-z]+)"},
        "anything": {},
    }


def test_what_a_model_cannot_read_in_a_tools_result_becomes_a_note(make_server, make_engine):
    engine = make_engine("llamacpp", quirks={"refuses_images": True})
    server = make_server(engine)

    for block in (PDF, IMAGE, IMAGE):  # The engine's refusal is learned in between.
        assert ask(server, "anthropic", with_result(block)).status == 200
        assert "was left out here" in engine.last.prompt
    assert ask(server, "anthropic", [user([IMAGE])]).status == 400
    assert ask(server, "anthropic", [user([PDF])]).status == 400


def test_blocks_and_tools_reach_the_model_or_are_refused_by_name(server, engine):
    found = {
        "type": "search_result",
        "source": "a.org",
        "title": "Tides",
        "content": [{"type": "text", "text": "Low"}],
    }
    ask(server, "anthropic", with_result(found, {"type": "tool_reference", "tool_name": "ferry"}))
    assert all(text in engine.last.prompt for text in ("a.org", "Tides", "Low", "ferry"))

    ask(server, "anthropic", tools=[{"type": "bash_20250124", "name": "bash"}])
    assert "command" in engine.last.body["tools"][0]["function"]["parameters"]["properties"]
    ask(
        server, "responses", [{"type": "additional_tools", "tools": TOOLS["responses"]}, user("Hi")]
    )
    assert engine.last.body["tools"][0]["function"] == TIMETABLE

    assert (
        "memory"
        in ask(server, "anthropic", tools=[{"type": "memory_20250818", "name": "memory"}]).error
    )
    for kind in ("apply_patch", "local_shell"):
        assert kind in ask(server, "responses", tools=[{"type": kind}]).error
        assert kind in ask(server, "responses", [{"type": f"{kind}_call"}]).error


def test_strict_and_logprobs_are_passed_on(server, engine):
    text = {"format": {"type": "json_schema", "schema": {"type": "object"}, "strict": True}}
    ask(server, "responses", text=text, tools=[TOOLS["responses"][0] | {"strict": True}])
    assert engine.last.body["response_format"]["json_schema"]["strict"] is True
    assert engine.last.body["tools"][0]["function"]["strict"] is True

    for suffix in ("", "-stream"):
        message = ask(server, f"responses{suffix}", top_logprobs=2, max_tokens=3).whole["output"][0]
        lines = ask(server, f"ollama{suffix}", logprobs=True, top_logprobs=2, max_tokens=3).events
        for entries in (
            message["content"][0]["logprobs"],
            [e for line in lines for e in line.get("logprobs", ())],
        ):
            assert [(e["token"], len(e["top_logprobs"])) for e in entries] == [
                (f" w{n}", 2) for n in range(3)
            ]


def test_input_type_is_passed_on(make_server, make_engine):
    engine = make_engine(kind="embedding")

    assert make_server(engine).post("/v1/embeddings", {"input": "Hi", "input_type": "query"}).ok
    assert engine.last.body["input_type"] == "query"


def test_reasoning_is_also_the_summary_where_one_is_asked_for(server, engine):
    engine.reply({"reasoning": "H"}, {"reasoning": "m."}, "Yes.")

    answer = ask(server, "responses-stream", reasoning={"summary": "auto"})

    events = [event for event in answer.events if "summary" in event["type"]]
    assert (
        "".join(event.get("delta", "") for event in events) == events[-1]["part"]["text"] == "Hm."
    )
    assert answer.whole["output"][0]["summary"] == [{"type": "summary_text", "text": "Hm."}]
    assert "summary_text" not in str(ask(server, "responses-stream").events)


def test_an_engines_limits_are_kept(pool):
    server, engines = pool
    stops = [*(f"<{number}>" for number in range(32)), " w2"]

    for mode in ("sglang", "koboldcpp"):
        answer = ask(server, "chat", model=mode, stop=stops)
        assert (answer.text, answer.ending, "stop" in engines[mode].last.body) == (
            words(2),
            "stop",
            False,
        )
    ask(server, "chat", model="tabbyapi", min_tokens=50, max_tokens=5)
    assert engines["tabbyapi"].last.body["min_tokens"] == 5
    ask(
        server, "chat", [user("Hi"), *[{"role": "assistant", "content": "A"}] * 2], model="llamacpp"
    )
    assert engines["llamacpp"].last.body["messages"][1:] == [
        {"role": "assistant", "content": "A\n\nA"}
    ]


def test_a_hosted_apis_oddities_are_understood(make_server, make_engine):
    engine = make_engine("openai")
    server = make_server(engine, share_prompt_cache=True)
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "prompt_cache_hit_tokens": 8}
    event = {"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}], "usage": usage}
    stream = f"data: : keepalive\n\ndata: null\n\ndata: {json.dumps(event)}\n\ndata: [DONE]\n\n"
    engine.fail(faults.Status(200, body=stream), times=1)
    engine.fail(faults.Status(500, message="This model does not support image inputs."), times=1)

    assert ask(server, "anthropic").whole["usage"]["cache_read_input_tokens"] == 8
    refused = ask(server, "anthropic", [user([IMAGE])])
    assert (refused.status, "image inputs" in refused.error) == (400, True)


def test_llama_cpp_fills_in_the_middle_on_its_own_route(make_server, make_engine):
    engine = make_engine("llamacpp")

    answer = make_server(engine).post(
        "/v1/completions", {"prompt": "a(", "suffix": ")", "max_tokens": 2}
    )

    assert answer.json()["choices"][0]["text"] == words(2)
    assert (engine.last.request.path, engine.last.body["input_suffix"]) == ("/infill", ")")


def test_sglang_is_taken_at_its_word(make_server, make_engine):
    engine = make_engine("sglang")
    about = {"is_generation": True, "tool_call_parser": None, "has_image_understanding": False}
    load = {
        "max_running_requests": 4,
        "max_total_num_tokens": 3000,
        "num_running_reqs": 0,
        "num_waiting_reqs": 0,
    }
    engine.routes["GET", "/model_info"] = lambda *_: about | {"reasoning_parser": "qwen3"}
    engine.routes["GET", "/v1/loads"] = lambda *_: {"loads": [load]}
    server = make_server(engine)

    assert server.post("/api/show", {}).json()["capabilities"] == ["completion", "thinking"]
    assert server.stats()["models"]["test-model"]["context_size"] == 3000
    begun = {"role": "assistant", "content": "Yes", "thinking": "Hm."}
    ask(server, "ollama", [user("Is it?"), begun])
    assert engine.last.body["messages"][-1]["content"] == "<think>\nHm.\n</think>\n\nYes"


def test_an_effort_that_is_refused_beside_tools_is_still_sent_without_them(server, engine):
    said = "Function tools with reasoning_effort are not supported."
    refusing(engine, lambda body: {"tools", "reasoning_effort"} <= body.keys() and said)

    assert ask(server, "chat", reasoning_effort="high", tools=TOOLS["chat"]).status == 200
    ask(server, "chat", reasoning_effort="high")

    assert engine.last.body["reasoning_effort"] == "high"


def test_the_admins_template_options_are_left_out_where_no_engine_has_them(
    make_server, make_engine
):
    models = {"m": {"defaults": {"chat_template_kwargs": {"style": "terse"}}}}
    server = make_server(make_engine("ollama").entry(serve_as="m"), models=models)

    assert ask(server, "chat").status == 200
    assert ask(server, "chat", chat_template_kwargs={"style": "long"}).status == 400
