"""What must hold whichever engine is behind us: every stand-in, and real vLLM and llama.cpp."""

import functools
import socket

import pytest

from llm_server import sampling
from tests.support.clients import APIS, begin, generate, row_of, wait_until
from tests.support.engine import FLAVOURS, Engine
from tests.support.ports import HOST
from tests.support.recordings import client_requests
from tests.support.sharing import serving

STORY = "Once upon a time, in a small town by the sea, there lived"
GREEDY = {"temperature": 0, "ignore_eos": True}
CONTEXT = 2048
STAND_INS = [name for name in FLAVOURS if name != "openai"]  # that one needs its mode set
NUMERIC = [
    name
    for name, field in sampling.Samplers.model_json_schema()["properties"].items()
    if field["anyOf"][0]["type"] in ("number", "integer") and name != "num_beams"
]


def engines(*names):
    groups = {name: name if name.startswith("real_") else f"contract-{name}" for name in names}
    return [pytest.param(it, marks=pytest.mark.xdist_group(groups[it])) for it in names]


@pytest.fixture(scope="module", params=engines(*STAND_INS, "real_llama", "real_vllm"))
def engine(request):
    if request.param in FLAVOURS:
        with Engine(request.param, context=CONTEXT) as stand_in:
            yield stand_in
    else:
        yield request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def server(engine):
    """No mode is configured, so every test relies on its detection."""
    hides_context = engine.flavour in ("transformers", "hosted", "vllm-legacy")
    entry = engine.entry(mode=None, context_size=CONTEXT if hides_context else None)
    with serving(entry, silence_timeout=120, first_token_timeout=600) as server:
        yield server


@pytest.fixture
def ask(server):
    return functools.partial(generate, server, timeout=600)


def test_the_mode_model_and_context_are_found_out(server, engine):
    model = {
        "vllm-legacy": "vllm-legacy",
        "ollama": f"{engine.model}:latest",
        "koboldcpp": f"koboldcpp/{engine.model}",
    }.get(engine.flavour, engine.model)

    assert f"is up: {model} on {engine.entry()['mode']}," in server.log()
    assert server.get("/api/v1/model").json()["result"] == model
    if engine.flavour == "ollama":  # it tells only once the model is loaded
        generate(server)
    wait_until(lambda: server.get("/api/extra/true_max_context_length").json()["value"] == CONTEXT)


def test_every_api_gets_text_and_leaves_its_row(server, ask):
    results = {api: ask(api, STORY, max_tokens=6, **GREEDY) for api in APIS}

    for api, result in results.items():
        row = row_of(server, result)
        assert (result.error, result.complete) == (None, True), api
        assert result.finish_reason == (None if api == "websocket" else "length"), api
        assert (row["outcome"], row["response_tokens"]) == ("served", 6), api
        assert (row["response"], STORY in row["prompt"]) == (result.text, True), api
        assert len(result.text.split()) > 2, api
    assert len({it.text for api, it in results.items() if "chat" not in api}) == 1
    assert results["chat"].text == results["chat-stream"].text


@pytest.mark.parametrize("others", [0, 40])
def test_a_stop_string_ends_the_reply(ask, others):
    whole = ask("kobold", STORY, max_tokens=8, **GREEDY).text
    stop = whole[7:13]

    stops = [*(f"<{number}>" for number in range(others)), "", stop]
    result = ask("kobold-sse", STORY, max_tokens=8, stop=stops, **GREEDY)

    assert (result.text, result.finish_reason) == (whole.partition(stop)[0], "stop")


def test_the_token_count_is_what_the_engine_reads(server, engine, ask):
    counted = server.post("/api/extra/tokencount", {"prompt": STORY}).json()
    read = ask("completions", STORY, max_tokens=1).usage["prompt_tokens"]

    assert counted["value"] == len(counted["ids"])
    if engine.flavour in ("vllm", "llamacpp", "sglang", "tabbyapi", "koboldcpp"):
        assert counted["value"] == read
    else:  # one of the two is an estimate
        assert counted["value"] == pytest.approx(read, rel=0.5)


def test_the_clients_own_presets_are_accepted(ask):
    presets = {
        "kobold": "sillytavern-1.19.0-kobold-generate",
        "kobold-sse": "koboldlite-339-sse",
        "websocket": "sillytavern-1.10.0-ws-stream",
        "completions-stream": "sillytavern-1.19.0-ooba-completions-stream",
    }
    for api, name in presets.items():
        lengths = {"max_length": 2, "max_new_tokens": 2, "max_tokens": 2}
        result = ask(api, **client_requests()[name]["body"] | lengths)

        assert (result.error, "[Error" in result.text) == (None, False), result


@pytest.mark.parametrize("value", [-1e9, -1, 0, 1e-9, 0.5, 3, 1e9, 2**63])
def test_every_sampler_at_an_extreme_is_accepted(ask, value):
    result = ask("kobold", STORY, max_tokens=2, **dict.fromkeys(NUMERIC, value))

    assert result.status == 200, result.error


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0, "top_p": 0.5, "top_k": 40},
        {"logit_bias": {"300": 1000, "301": -1000}, "custom_token_bans": "302,303"},
        {"logit_bias": {"9999999": 1}, "custom_token_bans": "9999998"},  # made for another model
        {"banned_strings": [f"phrase {number}" for number in range(300)]},
        {"banned_tokens": ["shivers", " ", ""], "dry_sequence_breakers": ["\n", ""]},
        {"dry_multiplier": 0.8, "dry_sequence_breakers": "[]", "stop_token_ids": [2]},
        {"num_beams": 2, "length_penalty": 1.5, "early_stopping": True, "temperature": 0.7},
        {"min_length": 500, "do_sample": False, "add_bos_token": False},
    ],
    ids=lambda fields: "+".join(fields),
)
def test_unusual_combinations_are_accepted(ask, fields):
    result = ask("kobold", STORY, max_tokens=3, **fields)

    assert result.status == 200, result.error
    assert result.text
    assert STORY not in result.text


def test_a_grammar_reaches_each_engine_that_takes_one_and_a_real_one_obeys_it(engine, ask):
    grammar = 'root ::= "yes" | "no"'
    fields_by_mode = {
        "vllm": {"structured_outputs": {"grammar": grammar}},
        "llamacpp": {"grammar": grammar},
        "oobabooga": {"grammar_string": grammar},
        "sglang": {"ebnf": grammar},
        "tabbyapi": {"grammar_string": grammar},
        "koboldcpp": {"grammar": grammar},
    }

    result = ask("kobold", STORY, grammar=grammar)

    if engine.flavour not in fields_by_mode:
        assert (result.status, "grammar" in result.error) == (400, True)
    elif isinstance(engine, Engine):
        sent = {name: it for name, it in engine.last.body.items() if "root ::=" in str(it)}
        assert sent == fields_by_mode[engine.flavour]
    else:
        assert result.text in ("yes", "no")


def test_a_long_story_is_cut_to_fit(server, engine, ask):
    fields = {"max_context_length": 128, "memory": "A tale.\n"} | GREEDY
    result = ask("kobold", "It rained. " * 2000 + STORY, max_tokens=4, **fields)

    assert (result.status, result.finish_reason) == (200, "length")
    if isinstance(engine, Engine):
        assert engine.last.prompt.startswith("A tale.\n")
        assert 64 < engine.last.job.prompt_tokens <= 124
    else:
        assert 110 < row_of(server, result)["prompt_tokens"] <= 124


def test_too_long_a_chat_is_refused(ask):
    result = ask("chat", "It rained. " * 2000)

    assert (result.status, result.body["error"]["code"]) == (400, "context_length_exceeded")


def test_the_sdk_accepts_chat_with_logprobs_and_two_replies(server, engine):
    if engine.flavour not in ("vllm", "llamacpp"):
        pytest.skip("This engine, or its stand-in, does not have both on both routes.")
    options = {"model": "any", "n": 2, "max_tokens": 3, "extra_body": GREEDY, "timeout": 600}
    client, messages = server.openai(), [{"role": "user", "content": STORY}]

    chat = client.chat.completions.create(messages=messages, logprobs=True, **options)
    completion = client.completions.create(prompt=STORY, logprobs=2, **options)

    assert [len(choice.logprobs.content) for choice in chat.choices] == [3, 3]
    assert [len(choice.logprobs.tokens) for choice in completion.choices] == [3, 3]
    assert chat.usage.completion_tokens == completion.usage.completion_tokens == 6


def test_an_abort_returns_the_text_so_far(server, engine, ask):
    if is_stand_in := isinstance(engine, Engine):
        engine.hold(after=3, times=1)
    call = begin(server, "kobold-sse", STORY, max_tokens=1500, genkey="KCPP1", **GREEDY)
    seen = call.read(2)

    assert server.post("/api/extra/abort", {"genkey": "KCPP1"}).json()["done"]

    result = call.finish()
    row = row_of(server, result)
    assert (result.text.startswith(seen), result.complete) == (True, True)
    assert (row["outcome"], row["response"]) == ("cancelled", result.text)
    if is_stand_in:
        wait_until(lambda: engine.last.outcome == "cancelled")
    assert ask("kobold", STORY).status == 200


def test_a_model_with_no_chat_template_gets_markers(engine, ask):
    if not isinstance(engine, Engine):
        pytest.skip("The real model has a template.")
    if engine.flavour in ("ollama", "koboldcpp"):
        pytest.skip("This engine falls back on a format of its own.")
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello."), ("user", "Bye")]
    messages = [{"role": role, "content": text} for role, text in turns]
    engine.reply("Good", "bye.", "\n\n##", "# USER:", " Wait", when="Bye")
    engine.has_chat_template = False
    try:
        wait_until(lambda: ask("chat", messages=messages).text == "Goodbye.")
        streamed = ask("chat-stream", messages=messages, max_tokens=None)
    finally:
        engine.has_chat_template = True

    assert (streamed.text, streamed.finish_reason) == ("Goodbye.", "stop")
    assert engine.last.prompt == (
        "### SYSTEM: Be brief.\n\n### USER: Hi\n\n### ASSISTANT: Hello.\n\n"
        "### USER: Bye\n\n### ASSISTANT:"
    )


def test_asked_to_close_its_connection_it_says_so_and_does(engine):
    """Only then is a blocking reply read rarely."""
    if engine.flavour == "koboldcpp":
        pytest.skip("It always closes, though it says keep-alive.")
    with socket.create_connection((HOST, engine.port), timeout=3) as connection:
        connection.sendall(
            b"GET /v1/models HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
        )
        answer = connection.makefile("rb").read()

    assert b"\r\nconnection: close\r\n" in answer.lower()
