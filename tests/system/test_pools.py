"""Unequal engines under one name: each request goes only where it fits."""

import contextlib
import json
import threading

import pytest

from tests.support.clients import APIS, OPENAI_APIS, begin, generate, wait_until
from tests.support.engine import faults, tokenizer, words
from tests.support.fleet import Machine, address, crowd, texts
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("pools")

SMALL, LARGE = 4096, 32768
TOOLS = [{"type": "function", "function": {"name": "roll", "parameters": {"type": "object"}}}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
FEATURES = {
    "tools": {"tools": TOOLS},
    "images": {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}, IMAGE]}]},
    "choices": {"n": 2},
    "schema": {"response_format": {"type": "json_object"}},
    "grammar": {"grammar": 'root ::= "yes"'},
}
VLLM_REFUSALS = {
    "tools": '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser '
    "to be set",
    "images": "test-model is not a multimodal model",
}


def story(tokens):
    return "".join(f" s{number}" for number in range(tokens))


def lacking_llama():
    engine = Machine("llamacpp")
    lacks = {"modalities": {"vision": False}, "chat_template_caps": {"supports_tools": False}}
    usual = engine.route("GET", "/props", lambda *call: usual(*call) | lacks)
    return engine


def listing_two(model):
    engine = Machine(model=model)

    def models(*call):
        (listed,) = usual(*call)["data"]
        return {"object": "list", "data": [listed | {"id": "an-adapter"}, listed]}

    usual = engine.route("GET", "/v1/models", models)
    return engine


@pytest.fixture(scope="module")
def running():
    """In each pool the lesser engine comes first, where it would win a tie."""
    pools = {
        "mistral": [
            Machine("llamacpp", model="mistral-q4.gguf", context=SMALL),
            Machine(model="org/Mistral-7B", context=LARGE),
        ],
        "raw": [Machine("vllm-legacy"), Machine()],
        "standard": [Machine("openai"), Machine()],
        "llama": [lacking_llama(), Machine()],
        "llama-alone": [lacking_llama()],
        "tools": [Machine(), Machine()],
        "images": [Machine(), Machine()],
        "vllm-alone": [Machine()],
        "unsure": [listing_two("base")],
        "told": [listing_two("base")],
    }
    with contextlib.ExitStack() as stack:
        entries = [
            stack.enter_context(engine).entry(serve_as=name)
            for name, engines in pools.items()
            for engine in engines
        ]
        entries[-1]["model"] = "base"
        config = {"concurrent_gens": 2, "default_model": "mistral", "preempt_after": 0}
        yield stack.enter_context(serving(*entries, **config)), pools


@pytest.fixture
def server(running):
    return running[0]


@pytest.fixture
def pools(running):
    for engines in running[1].values():
        for engine in engines:
            engine.reset()
    return running[1]


def on_both(server, engines, api, **options):
    """Four members fill the two slots of each engine. Returns their results."""
    gates = [engine.hold() for engine in engines]
    calls = crowd(server, 4, api, **options)
    for gate in gates:
        gate.wait(2)
    for gate in gates:
        gate.release()
    return [call.finish() for call in calls]


@pytest.mark.parametrize("api", APIS)
def test_each_engine_hears_its_own_name_and_the_client_the_public_one(server, pools, api):
    results = on_both(server, pools["mistral"], api, model="mistral")

    assert {result.shown for result in results} == {words(5)}
    for engine in pools["mistral"]:
        assert [it.body["model"] for it in engine.generations] == [engine.model] * 2
    if api in OPENAI_APIS:
        assert {event["model"] for it in results for event in it.events} == {"mistral"}
        assert {server.row_of(result)["model"] for result in results} == {"mistral"}


def test_only_the_public_name_is_listed_with_the_largest_context(server, pools):
    listed = server.get("/openai/v1/models")

    assert "mistral" in [model["id"] for model in listed.json()["data"]]
    for engine in pools["mistral"]:
        assert engine.model not in listed.text + server.get("/api/stats").text
    figures = server.stats()["models"]["mistral"]
    assert (figures["context_size"], figures["slots"]) == (LARGE, 4)
    for path in ("/api/v1/config/max_context_length", "/api/extra/true_max_context_length"):
        assert server.get(path).json()["value"] == LARGE


def test_tokens_are_counted_by_either_engine(server, pools):
    def has_asked_both():
        text = story(len([call for it in pools["mistral"] for call in it.tokenizer_calls]) + 1)
        counted = server.post("/api/extra/tokencount", {"prompt": text})
        assert counted.json()["ids"] == tokenizer.encode(text)
        return all(engine.tokenizer_calls for engine in pools["mistral"])

    wait_until(has_asked_both)
    assert {call.status for it in pools["mistral"] for call in it.tokenizer_calls} == {200}


def test_an_engine_that_lists_several_models_needs_to_be_told_which(server, pools):
    refused, served = (generate(server, "chat", model=name) for name in ("unsure", "told"))

    assert (refused.status, "serve_as needs `model`" in refused.error) == (503, True)
    assert (served.text, served.body["model"]) == (words(5), "told")
    assert pools["told"][0].last.body["model"] == "base"
    assert "an-adapter" not in server.stats()["models"]


@pytest.mark.parametrize("api", APIS)
def test_a_long_prompt_is_served_whole_by_the_large_engine(server, pools, api):
    small, large = pools["mistral"]

    assert generate(server, api, story(8000)).shown == words(5)

    assert story(8000) in large.last.prompt
    assert not [it for it in small.requests if it.path.endswith("completions")]


def test_the_reply_must_fit_too(server, pools):
    small, large = pools["mistral"]
    large.reply(length=5)

    for number in range(4):
        result = generate(server, prompt=story(SMALL - 100), max_tokens=200, ip=address(number))
        assert result.shown == words(5)

    assert [it.body["max_tokens"] for it in large.generations] == [200] * 4
    assert not small.generations


def test_a_prompt_is_trimmed_or_refused_only_at_the_largest_context(server, pools):
    _, large = pools["mistral"]
    prompt = story(LARGE + 1000)

    assert generate(server, prompt=prompt).shown == words(5)
    refused = generate(server, "chat", prompt)

    assert prompt.endswith(large.last.prompt)
    assert 0.95 * LARGE < tokenizer.count(large.last.prompt) <= LARGE - 5
    assert (refused.status, f"holds {LARGE}" in refused.error) == (400, True)


def test_a_chat_that_names_no_length_gets_the_room_that_its_engine_has(server, pools):
    small, large = engines = pools["mistral"]
    for engine in engines:
        engine.reply(length=5)

    assert {it.shown for it in on_both(server, engines, "chat", max_tokens=None)} == {words(5)}

    assert large.last.body["max_tokens"] == 8192
    assert SMALL - 100 < small.last.body["max_tokens"] <= SMALL - small.last.job.prompt_tokens


def test_a_prompt_that_an_engine_finds_too_long_after_all_goes_to_a_larger(server, pools):
    small, large = pools["mistral"]
    small.fail(faults.Status(400, message="the request exceeds the available context size"))
    gate = large.hold()

    calls = crowd(server, 4, "chat")
    wait_until(lambda: small.generations)
    gate.release()

    assert texts(calls) == {words(5)}
    assert len(large.generations) == 4


@pytest.mark.parametrize(
    ("pool", "feature"),
    [
        *(("raw", feature) for feature in ("tools", "images", "choices", "schema")),
        *(("llama", feature) for feature in ("tools", "images")),
        ("standard", "grammar"),
    ],
)
def test_a_request_waits_for_the_engine_that_has_its_feature(server, pools, pool, feature):
    lesser, able = pools[pool]
    gate = able.hold()
    calls = crowd(server, 3, "chat", model=pool, **FEATURES[feature])
    server.wait_queue(queued=1, processing=2)

    assert generate(server, "chat", "Plain", model=pool).shown == words(5)
    gate.release()

    assert texts(calls) == {words(5)}
    assert (len(lesser.generations), len(able.generations)) == (1, 3)


def test_if_no_engine_has_the_feature_it_is_refused(server, pools):
    assert "tools" in generate(server, "chat", model="llama-alone", tools=TOOLS).error


@pytest.mark.parametrize("feature", VLLM_REFUSALS)
def test_vllm_refusing_for_lack_of_a_feature_moves_the_request_and_is_remembered(
    server, pools, feature
):
    lesser, able = pools[feature]
    lesser.fail(faults.Status(400, message=VLLM_REFUSALS[feature]))

    for number in range(6):
        result = generate(server, "chat", model=feature, ip=address(number), **FEATURES[feature])
        assert result.shown == words(5)

    assert (len(lesser.generations), len(able.generations)) == (1, 6)
    lesser.recover()
    assert {it.shown for it in on_both(server, pools[feature], "chat", model=feature)} == {words(5)}


def test_with_no_other_engine_the_client_hears_vllms_refusal(server, pools):
    pools["vllm-alone"][0].fail(faults.Status(400, message=VLLM_REFUSALS["tools"]))

    result = generate(server, "chat", model="vllm-alone", tools=TOOLS)

    assert (result.status, "--enable-auto-tool-choice" in result.error) == (400, True)


def test_a_long_chat_keeps_to_the_large_engine_while_either_comes_and_goes(
    make_server, make_engine
):
    small, large = make_engine(context=SMALL, healthy=False), make_engine(context=LARGE)
    server = make_server(small, large, concurrent_gens=1, probe_interval=0.1)
    gate = large.hold()
    calls = crowd(server, 1)
    gate.wait()
    calls.append(begin(server, "chat", story(8000)))
    server.wait_queue(queued=1)

    small.healthy = True
    wait_until(lambda: server.stats()["models"]["test-model"]["slots"] == 2)
    assert generate(server, prompt="Short").shown == words(5)
    gate.release()

    assert texts(calls) == {words(5)}
    assert small.prompts == ["Short"]

    large.stop()
    wait_until(lambda: server.stats()["models"]["test-model"]["context_size"] == SMALL)
    chat = generate(server, "chat", story(8000))
    assert (chat.status, "for a request of this size" in chat.error) == (503, True)
    assert generate(server, prompt=story(8000)).shown == words(5)
    assert story(8000).endswith(small.last.prompt)

    server.restart()
    assert generate(server, "chat", story(8000)).status == 503, "its context is remembered"


@pytest.mark.parametrize("api", ["chat", "chat-stream"])
def test_a_reply_that_outgrows_a_small_context_goes_on_in_a_larger(make_server, make_engine, api):
    small, large = make_engine(context=700, length=900), make_engine(context=LARGE, length=900)
    server = make_server(small, large, concurrent_gens=1)
    gate = large.hold(when="Busy")
    busy = begin(server, prompt="Busy" + story(1000), ip=address(1))
    gate.wait()

    call = begin(server, api, max_tokens=None)
    server.wait_queue(queued=1)
    gate.release()

    result, row = call.finish(), server.row_of(call.result)
    assert busy.finish().complete
    assert (result.finish_reason, small.last.body["max_tokens"] < 700) == ("stop", True)
    assert row["response_tokens"] == len(result.text.split()) > 700


def test_a_chat_beyond_every_known_context_is_left_to_an_engine_that_tells_none(
    make_server, make_engine
):
    small, silent = make_engine(context=SMALL), make_engine("openai", context=LARGE)
    server = make_server(small, silent)

    assert generate(server, "chat", story(8000)).shown == words(5)
    assert not small.generations


def test_one_members_poison_does_not_keep_the_only_large_engine_resting(make_server, make_engine):
    small, large = make_engine(context=SMALL), make_engine(context=LARGE)
    server = make_server(small, large)
    large.fail(faults.Status(500), when="Poison")

    def failures():
        records = server.redis().hgetall("llm:backends").values()
        return [it["failed_at"] for it in map(json.loads, records) if "failed_at" in it]

    def poison(member):
        assert generate(server, "chat", "Poison" + story(8000), ip=address(member)).status == 503
        return failures()

    first = poison(1)
    assert poison(1) == first != []
    assert poison(2) > first, "another member is heard"


def test_renaming_a_backend_while_a_new_one_is_probed_fails_no_request(make_server, cleanup):
    old, new = (cleanup.enter_context(Machine()) for _ in range(2))
    server, probed, answer = make_server(old), threading.Event(), threading.Event()

    def slow_list(*call):
        probed.set()
        answer.wait(3)
        return usual(*call)

    usual = new.route("GET", "/v1/models", slow_list)
    server.edit_config(cluster=[old.entry(name="renamed"), new.entry()])
    assert probed.wait(10)

    assert generate(server).shown == words(5)
    answer.set()
