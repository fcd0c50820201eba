"""What a client asks for is done on every engine, or refused in words that say why."""

import gzip
import json

import pytest

from tests.support.clients import APIS, PATHS, generate, row_of
from tests.support.engine import tokenizer, words
from tests.support.engine.faults import Status
from tests.support.engine.flavours.compatible import DONE, sse
from tests.support.oddities import Raw, shared_fleet

pytestmark = pytest.mark.xdist_group("no_silent_change")
CONTEXT = 400
RULES = "Obey the rules of the club."
REASONERS = ("vllm", "llamacpp", "sglang", "tabbyapi", "koboldcpp", "hosted", "ollama")
FLAVOURS = (*REASONERS, "vllm-legacy", "oobabooga")
engines, server = shared_fleet(
    {
        **{name: {"flavour": name} for name in FLAVOURS},
        "small": {"context": CONTEXT},
        "small-unknown": {"flavour": "hosted", "context": CONTEXT},
        "club": {"context": CONTEXT},
        "club-unknown": {"flavour": "hosted", "context": CONTEXT},
    },
    default_model="vllm",
    openai_silent_trim=True,
    models={name: {"system_prompt": RULES} for name in ("club", "club-unknown")},
)

COMPLETIONS = ("completions", "completions-stream")
CHATS = ("chat", "chat-stream")


def reasoning_of(result):
    choices = [choice for event in result.events for choice in event["choices"]]
    messages = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    return "".join(it.get("reasoning_content") or it.get("reasoning", "") for it in messages)


@pytest.mark.parametrize("model", REASONERS)
def test_stop_strings_apply_to_the_answer_only(server, engines, model):
    engine, thought = engines[model], "She would say\nAnn: no"
    engine.reply({"reasoning_content": thought}, "Yes.", "\nAnn", ": more")

    for api in CHATS:
        result = generate(server, api, model=model, stop=["\nAnn:"])
        assert (reasoning_of(result), result.text) == (thought, "Yes.")
        assert result.finish_reason == "stop"
        assert not engine.last.job.stops, "a real engine would have stopped in the reasoning"
    assert len(engine.generations) <= len(CHATS) + 1

    engine.reset()
    assert generate(server, "completions", model=model, stop=" w2").text == words(2)
    if model != "koboldcpp":  # It would not say that it had met one.
        assert engine.last.job.stops == [" w2"], "a raw prompt has no reasoning to protect"


@pytest.mark.parametrize("model", FLAVOURS)
@pytest.mark.parametrize("api", COMPLETIONS)
def test_echo_puts_the_prompt_first(server, api, model):
    result = generate(server, api, "One, two.", model=model, echo=True)
    stopped = generate(server, api, "One, two.", model=model, echo=True, stop=["two", " w2"])

    assert result.text == "One, two." + words(5)
    assert row_of(server, result)["response_tokens"] == 5
    assert (stopped.text, stopped.finish_reason) == ("One, two." + words(2), "stop")


@pytest.mark.parametrize("model", FLAVOURS)
@pytest.mark.parametrize("api", COMPLETIONS)
def test_echo_with_max_tokens_0_adds_no_token(server, engines, api, model):
    usage = {"include_usage": True}

    result = generate(server, api, model=model, echo=True, max_tokens=0, stream_options=usage)

    assert (result.text, result.finish_reason) == ("Hello", "length")
    assert result.usage["completion_tokens"] == 0
    assert all(generation.job.max_tokens == 1 for generation in engines[model].generations)


@pytest.mark.parametrize("prompt", ["Hello", ["Hello", "Bye"]])
def test_the_system_prompt_is_not_echoed(server, prompt):
    result = generate(server, "completions", prompt, model="club", echo=True)

    assert result.text == "Hello" + words(5)


@pytest.mark.parametrize("model", ["vllm", "llamacpp"])
def test_each_of_several_prompts_is_echoed_in_its_own_choice(server, model):
    result = generate(server, "completions", ["A", "B"], model=model, echo=True, max_tokens=1)

    assert [choice["text"] for choice in result.body["choices"]] == ["A w0", "B w0"]


@pytest.mark.parametrize("prompt", ["a b", tokenizer.encode("a b")])
def test_a_prompt_can_be_scored(server, engines, prompt):
    scores = {"tokens": ["a", " b", " w0"], "token_logprobs": [None, -1.0, -2.0]}
    choice = {"index": 0, "text": "a b w0", "logprobs": scores, "finish_reason": "length"}
    engines["vllm"].fail(Raw(sse({"choices": [choice]}) + DONE))

    result = generate(server, "completions", prompt, echo=True, max_tokens=0, logprobs=1)

    assert result.text == "a b"
    assert result.body["choices"][0]["logprobs"] == {k: v[:2] for k, v in scores.items()}


@pytest.mark.parametrize("api", COMPLETIONS)
def test_our_own_echo_does_not_hide_the_engines_refusal(server, engines, api):
    engines["llamacpp"].fail(Status(400, message="That will not do."))

    result = generate(server, api, model="llamacpp", echo=True)

    assert (result.status, "That will not do." in result.error) == (400, True)


@pytest.mark.parametrize("api", CHATS)
def test_legacy_functions_are_refused_with_advice(server, engines, api):
    result = generate(server, api, functions=[{"name": "tide"}], function_call="auto")

    assert (result.status, result.body["error"]["param"]) == (400, "functions")
    assert "Use tools" in result.error
    assert generate(server, api, functions=[]).text == words(5)


@pytest.mark.parametrize("api", [*CHATS, *COMPLETIONS])
@pytest.mark.parametrize(("fields", "beams"), [({}, 1), ({"n": 2}, 2), ({"best_of": 4}, 4)])
def test_beam_search_reaches_vllm(server, engines, api, fields, beams):
    result = generate(server, api, use_beam_search=True, **fields)

    sent = engines["vllm"].last.body
    assert (sent["use_beam_search"], sent["n"], result.text) == (True, beams, words(5))
    made = {choice["index"] for event in result.events for choice in event["choices"]}
    assert len(made) == fields.get("n", 1)


@pytest.mark.parametrize("api", CHATS)
def test_a_custom_role_reaches_vllm(server, engines, api):
    messages = [{"role": "narrator", "content": "Rain."}, {"role": "user", "content": "Hello"}]

    assert generate(server, api, messages=messages).text == words(5)
    assert engines["vllm"].last.body["messages"] == messages


def round_of(number, calls):
    ids = [f"c{number}-{at}" for at in range(calls)]
    function = {"name": "f", "arguments": "{}"}
    made = [{"id": id_, "type": "function", "function": function} for id_ in ids]
    results = [{"role": "tool", "tool_call_id": id_, "content": "a result " * 10} for id_ in ids]
    return [{"role": "assistant", "content": None, "tool_calls": made}, *results]


@pytest.mark.parametrize("model", ["small", "small-unknown"])
@pytest.mark.parametrize("api", CHATS)
@pytest.mark.parametrize("calls", [1, 3])
def test_an_agent_keeps_its_task_and_its_newest_results(server, engines, api, model, calls):
    system, task = {"role": "system", "content": "Work."}, {"role": "user", "content": "Fix it."}
    earlier = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    work = [message for number in range(30) for message in round_of(number, calls)]

    result = generate(server, api, model=model, messages=[system, *earlier, task, *work])

    first, second, *kept = engines[model].last.body["messages"]
    assert (first, second, result.text) == (system, task, words(5))
    assert (kept[0]["role"], kept) == ("assistant", work[-len(kept) :])
    assert len(kept) > calls + 1


@pytest.mark.parametrize("model", ["club", "club-unknown"])
@pytest.mark.parametrize("api", ["kobold", "kobold-sse", "websocket"])
@pytest.mark.parametrize("size", [CONTEXT - 5, 20 * CONTEXT])
def test_the_system_prompt_survives_a_huge_memory(server, engines, api, model, size):
    memory = " ".join(f"m{number}" for number in range(size))

    assert generate(server, api, " The end.", model=model, memory=memory).text == words(5)

    prompt = engines[model].last.prompt
    assert prompt.startswith(f"{RULES}\n\n")
    assert prompt.endswith(f"m{size - 1} The end.")


@pytest.mark.parametrize("encoding", ["gzip", "GZIP", "br", "zstd", "identity, gzip"])
def test_a_compressed_request_gets_a_415_that_names_the_encoding(server, encoding):
    body = gzip.compress(json.dumps({"prompt": "Hello"}).encode())

    for path in {*PATHS.values(), "/api/extra/tokencount"} - {PATHS["websocket"]}:
        response = server.post(path, data=body, headers={"Content-Encoding": encoding})
        assert response.status_code == 415
        assert encoding.lower() in response.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["identity", "utf-8"])
def test_an_encoding_that_compresses_nothing_is_no_obstacle(server, encoding):
    assert generate(server, headers={"Content-Encoding": encoding}).text == words(5)


@pytest.mark.parametrize(
    ("base", "model"),
    [
        ("/v1/chat/completions", "vllm"),
        ("/v1/chat/completions/", "vllm"),
        ("/chat/completions", "vllm"),
        ("/openai/v1/completions", "vllm"),
        ("/api/v1/generate", "vllm"),
        ("/api/v1/stream", "vllm"),
        ("/api/extra/generate/stream", "vllm"),
        ("/v1/models", "vllm"),
        ("/sglang/v1/chat/completions", "sglang"),
        ("/api/sglang/v1/generate", "sglang"),
    ],
)
def test_a_whole_endpoint_works_as_the_base_url(server, engines, base, model):
    routes = [(api, PATHS[api].removeprefix("/openai")) for api in APIS]
    routes += [("chat", "/chat/completions"), ("completions", "/completions")]

    for api, route in routes:
        assert generate(server, api, path=base + route).text == words(5), route
    assert len(engines[model].generations) == len(routes)
    for route in ("/models", "/v1/models"):
        assert model in [it["id"] for it in server.get(base + route).json()["data"]]


def test_an_unknown_model_before_a_whole_endpoint_is_still_unknown(server):
    assert generate(server, "chat", path="/nope/v1/chat/completions/chat/completions").status == 404
