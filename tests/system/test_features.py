"""Every field that shapes an answer reaches the engine or is refused by name, on every engine."""

import json
import re

import jsonschema
import pytest

from llm_server.features import FEATURES
from llm_server.llm.detection import BACKENDS
from tests.support.clients import generate
from tests.support.engine import words
from tests.support.oddities import shared_fleet

pytestmark = pytest.mark.xdist_group("features")

FLAVOURS = {mode: "hosted" if mode == "openai" else mode for mode in BACKENDS}
engines, server = shared_fleet(
    {mode: {"flavour": flavour} for mode, flavour in FLAVOURS.items()}
    | {"bare": {"has_chat_template": False}}
    | {"toolless": {"flavour": "transformers", "quirks": {"reads_tools": False}}},
    default_model="vllm",
)

SCHEMA = {"type": "object", "properties": {"marked": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "marked", "parameters": SCHEMA}}]
PIXELS = "bWFya2Vk"
PREFILLED = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "marked"}]


def showing(part):
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": "See"}, part]}]}


IMAGE = showing({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PIXELS}"}})
AUDIO = showing({"type": "input_audio", "input_audio": {"data": PIXELS, "format": "wav"}})
VIDEO = showing({"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{PIXELS}"}})
FORMAT = {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}

# By the field that a refusal must name: the feature, the API, the request, and a pattern that shows
# the wish in what the engine gets, under any name that an engine has for it.
ASKED = {
    "tools": ("tools", "chat", {"tools": TOOLS}, "marked"),
    "tool_choice": (
        "forced_tool",
        "chat",
        {"tools": TOOLS, "tool_choice": "required"},
        '"required"',
    ),
    "image_url": ("images", "chat", IMAGE, PIXELS),
    "input_audio": ("audio", "chat", AUDIO, PIXELS),
    "video_url": ("video", "chat", VIDEO, PIXELS),
    "n": ("choices", "completions", {"n": 2}, '"n": 2'),
    "response_format": ("schema", "chat", {"response_format": FORMAT}, "marked"),
    "json_schema": ("schema", "completions", {"json_schema": SCHEMA}, "marked"),
    "guided_json": ("schema", "chat", {"guided_json": SCHEMA}, "marked"),
    "grammar": ("grammar", "kobold", {"grammar": 'root ::= "marked"'}, "marked"),
    "guided_regex": ("regex", "chat", {"guided_regex": "marked"}, "marked"),
    "guided_choice": ("choice", "completions", {"guided_choice": ["marked"]}, "marked"),
    "structured_outputs": (
        "structured_outputs",
        "chat",
        {"structured_outputs": {"structural_tag": "marked"}},
        "marked",
    ),
    "allowed_token_ids": ("allowed_token_ids", "chat", {"allowed_token_ids": [77]}, r"\[77\]"),
    "use_beam_search": ("beams", "completions", {"use_beam_search": True, "best_of": 2}, "beam"),
    "logprobs": ("logprobs", "completions", {"logprobs": 2}, "logprobs"),
    "echo": ("echo", "completions", {"echo": True, "logprobs": 1}, '"echo": true'),
    "suffix": ("suffix", "completions", {"suffix": "marked"}, "marked"),
    "continue_final_message": (
        "prefill",
        "chat",
        {"messages": PREFILLED, "continue_final_message": True, "add_generation_prompt": False},
        'continue_\\w+": true|marked"}]|ASSISTANT: marked"',
    ),
    "chat_template_kwargs": (
        "template_options",
        "chat",
        {"chat_template_kwargs": {"style": "marked"}},
        "marked",
    ),
    "thinking_token_budget": ("thinking_budget", "chat", {"thinking_token_budget": 77}, ": 77"),
}
# The stand-ins' own models, like most, cannot see, hear or fill in the middle.
OF_THE_MODEL = ("images", "audio", "video", "suffix")


def test_no_feature_is_left_out_here():
    assert {feature for feature, *_ in ASKED.values()} == set(FEATURES)


@pytest.mark.parametrize("mode", BACKENDS)
def test_each_field_is_honoured_or_refused(server, engines, mode):
    engine, wrong = engines[mode], {}
    for field, (feature, api, fields, pattern) in ASKED.items():
        engine.reset()
        result = generate(server, api, prefix=f"/{mode}", **fields)
        asked = [it.body for it in engine.generations if it.job.max_tokens > 1]  # and no trial
        sent = json.dumps(asked)
        is_honoured = result.status == 200 and re.search(pattern, sent)
        is_refused = result.status == 400 and field in result.error and not asked
        if feature not in BACKENDS[mode].supports:
            is_right = is_refused
        else:
            is_right = is_honoured or (is_refused and feature in OF_THE_MODEL)
        if not is_right:
            wrong[field] = (result.status, result.error, sent)

    assert wrong == {}


@pytest.mark.parametrize("field", ["tools", "image_url"])
def test_a_model_with_no_chat_template_refuses_what_needs_one(server, field):
    refused = generate(server, "chat", prefix="/bare", **ASKED[field][2])

    assert (refused.status, field in refused.error) == (400, True)
    assert refused.body["error"]["code"] == "unsupported_parameter"


def test_tools_that_transformers_would_drop_are_refused(server):
    refused = generate(server, "chat", prefix="/toolless", tools=TOOLS)

    assert (refused.status, "tools" in refused.error) == (400, True)
    assert generate(server, "chat", prefix="/toolless").text == words(5)


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "unknown"}}},
        {"tool_choice": "required"},
    ],
)
def test_a_forced_tool_must_be_among_the_tools(server, engines, fields):
    refused = generate(server, "chat", prefix="/ollama", **fields)

    assert (refused.status, refused.body["error"]["param"]) == (400, "tool_choice")
    assert not engines["ollama"].generations


def test_kobolds_route_honours_or_refuses_too(server, engines):
    assert generate(server, json_schema=SCHEMA, images=[], n=1, logprobs=False).status == 200
    assert "marked" in str(engines["vllm"].last.body["response_format"])
    for field, value in {"images": [PIXELS], "n": 2, "logprobs": True}.items():
        refused = generate(server, **{field: value})
        assert (refused.status, f"field {field}" in refused.error) == (400, True)


def test_the_definitions_of_forced_tools_stay_apart_on_ollama(server, engines):
    def tool(name, section, kind):
        argument = {"properties": {"a": {"$ref": f"#/{section}/T"}}, section: {"T": {"type": kind}}}
        return {"type": "function", "function": {"name": name, "parameters": argument}}

    tools = [tool("f", "$defs", "string"), tool("g", "definitions", "integer")]
    generate(server, "chat", prefix="/ollama", tools=tools, tool_choice="required")

    is_valid = jsonschema.Draft202012Validator(engines["ollama"].last.body["format"]).is_valid
    calls = [{"name": name, "arguments": {"a": value}} for name in "fg" for value in ("x", 1)]
    assert list(map(is_valid, calls)) == [True, False, False, True]


def test_a_model_with_no_chat_template_keeps_its_schema(server, engines):
    assert generate(server, "chat", prefix="/bare", response_format=FORMAT).status == 200
    assert engines["bare"].last.body["response_format"] == FORMAT


def test_a_prefill_is_refused_in_the_clients_dialect(server):
    body = {"model": "openai", "messages": PREFILLED, "max_tokens": 5}

    refused = server.post("/v1/messages", body)

    assert (refused.status_code, refused.json()["type"]) == (400, "error")
    assert "prefill" in refused.json()["error"]["message"]


def test_samplers_that_an_engine_lacks_are_still_ignored(server):
    preset = {"top_k": 40, "mirostat": 2, "dry_multiplier": 0.8, "num_beams": 2, "grammar": ""}

    assert generate(server, prefix="/openai/openai", **preset).text == words(5)


def test_in_a_pool_the_backend_that_can_gets_the_request(make_server, make_engine):
    plain, able = make_engine("llamacpp"), make_engine("vllm")
    server = make_server(plain, able)
    server.wait_for_log("on vllm")

    for _ in range(6):
        assert generate(server, "completions", guided_regex="a+").status == 200
    assert (len(plain.generations), len(able.generations)) == (0, 6)

    able.stop()
    assert generate(server, "completions", guided_regex="a+").status == 503
    assert not plain.generations


@pytest.mark.parametrize("field", ["documents", "audio", "include_stop_str_in_output"])
def test_what_no_engine_is_given_is_refused(server, field):
    refused = generate(server, "chat", **{field: True})

    assert (refused.status, field in refused.error) == (400, True)


def test_a_reply_cannot_follow_two_formats(server):
    for other in ({"guided_regex": "a+"}, {"grammar": 'root ::= "a"'}):
        assert generate(server, "chat", response_format=FORMAT, **other).status == 400


def test_ollama_is_forced_to_call_a_tool_by_a_schema(server, engines):
    engines["ollama"].reply('{"name": "marked", ', '"arguments": {"marked": "yes"}}')

    result = generate(server, "chat", prefix="/ollama", tools=TOOLS, tool_choice="required")

    [call] = result.body["choices"][0]["message"]["tool_calls"]
    assert (result.text, result.finish_reason) == ("", "tool_calls")
    assert json.loads(call["function"]["arguments"]) == {"marked": "yes"}


def test_one_call_and_no_reasoning_hold_on_an_engine_that_ignores_them(server, engines):
    calls = [
        {"index": it, "id": f"c{it}", "function": {"name": "marked", "arguments": "{}"}}
        for it in range(2)
    ]
    engines["koboldcpp"].reply({"reasoning_content": "Hm."}, {"tool_calls": calls})
    fields = {"tools": TOOLS, "parallel_tool_calls": False, "include_reasoning": False}

    message = generate(server, "chat", prefix="/koboldcpp", **fields).body["choices"][0]["message"]

    assert ([it["id"] for it in message["tool_calls"]], "Hm." in str(message)) == (["c0"], False)
