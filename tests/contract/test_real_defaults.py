"""Real Ollama and llama.cpp as they come, with only their URLs in the config."""

import pytest
import requests

from tests.support.clients import generate, in_parallel, row_of, wait_until
from tests.support.sharing import serving

pytestmark = pytest.mark.more_engines

STORY = "Once upon a time, there was a girl who"
GREEDY = {"temperature": 0, "timeout": 600}


def serve(engine):
    patient = {"silence_timeout": 120, "first_token_timeout": 600, "probe_interval": 0.3}
    with serving(engine.entry(mode=None), simultaneous_requests_per_ip=8, **patient) as server:
        yield server


@pytest.fixture(scope="module")
def before_ollama(real_ollama):
    yield from serve(real_ollama)


@pytest.fixture(scope="module")
def before_llama(real_llama_default):
    yield from serve(real_llama_default)


@pytest.fixture(scope="module")
def before_router(real_llama_router):
    yield from serve(real_llama_router)


def contexts(server):
    return {it["id"]: it["max_model_len"] for it in server.get("/v1/models").json()["data"]}


def ask_directly(engine, route, **body):
    return requests.post(engine.url + route, json=body, timeout=600).json()


def test_four_prompts_that_overrun_llamas_shared_context_are_all_served(before_llama):
    prompts = [f"{name} ran. " + "It rained. " * 66 for name in ("Ann", "Bob", "Cat", "Dan")]
    fields = {"max_tokens": 12, "ignore_eos": True} | GREEDY

    results = in_parallel(
        lambda prompt: generate(before_llama, "completions", prompt, **fields), prompts, 600
    )

    assert [(it.status, it.finish_reason) for it in results] == [(200, "length")] * 4
    assert all(it.usage["prompt_tokens"] >= 200 for it in results)
    assert "share a context of 512 tokens" in before_llama.log()
    assert "is up: smollm2 on llamacpp, 4 at a time" in before_llama.log()


def test_each_of_a_routers_models_has_its_own_context_and_tokenizer(
    before_router, real_llama_router
):
    server, router = before_router, real_llama_router
    assert contexts(server) == router.contexts

    for model, context in router.contexts.items():
        result = generate(server, "completions", STORY, model=model, **GREEDY)
        counted = server.post(f"/{model}/api/extra/tokencount", {"prompt": STORY}).json()
        too_long = generate(server, "chat", "It rained. " * 400, model=model)

        own = ask_directly(router, "/tokenize?autoload=false", model=model, content=STORY)
        assert (result.status, result.usage["prompt_tokens"]) == (200, counted["value"])
        assert counted["ids"] == own["tokens"]
        assert f"context holds {context}," in too_long.error

    assert server.post("/alpha/api/extra/tokencount", {"prompt": "Not loaded"}).json()["value"]
    listed = requests.get(f"{router.url}/v1/models", timeout=60).json()["data"]
    assert [it["id"] for it in listed if it["status"]["value"] != "unloaded"] == ["beta"]
    assert contexts(server) == router.contexts


def test_a_routers_load_cuts_off_no_reply(before_router):
    fields = {"max_tokens": 12, "ignore_eos": True} | GREEDY

    results = in_parallel(
        lambda model: generate(before_router, "chat", "Hi", model=model, **fields),
        ["alpha", "beta"] * 2,
        600,
    )

    assert [(it.status, it.finish_reason) for it in results] == [(200, "length")] * 4


def test_ollama_continues_a_kobold_prompt(before_ollama, real_ollama):
    options = {"temperature": 0, "num_predict": 6}
    own = {"model": "alpha:135m", "prompt": STORY, "options": options, "stream": False}

    result = generate(before_ollama, "kobold", STORY, model="alpha:135m", max_tokens=6, **GREEDY)

    raw = ask_directly(real_ollama, "/api/generate", raw=True, **own)
    assert (result.text, result.text[0]) == (raw["response"], " ")
    assert row_of(before_ollama, result)["prompt_tokens"] == raw["prompt_eval_count"] == 10
    assert "on ollama, 1 at a time" in before_ollama.log()


def test_memory_survives_a_prompt_too_long_for_ollama(before_ollama):
    memory = "The name of the cat is Zanzibar.\n"
    prompt = "Everything continued quietly throughout. " * 300 + "\nThe name of the cat is"

    result = generate(before_ollama, "kobold", prompt, memory=memory, model="alpha:135m", **GREEDY)

    assert "Zanzibar" in result.text
    assert row_of(before_ollama, result)["prompt_tokens"] < 512


def test_ollama_serves_eight_chats_at_once(before_ollama):
    results = in_parallel(
        lambda n: generate(
            before_ollama, "chat", f"Count to {n}.", model="alpha:135m", max_tokens=3, **GREEDY
        ),
        range(8),
        600,
    )

    assert [(it.status, bool(it.text)) for it in results] == [(200, True)] * 8


def test_ollama_obeys_a_schema_and_gives_logprobs(before_ollama):
    schema = {"name": "reply", "schema": {"type": "string", "enum": ["pear"]}}
    fields = {"response_format": {"type": "json_schema", "json_schema": schema}} | GREEDY

    result = generate(
        before_ollama, "chat", model="alpha:135m", max_tokens=9, logprobs=True, **fields
    )

    scores = result.body["choices"][0]["logprobs"]["content"]
    assert result.text.strip() == '"pear"'
    assert "".join(it["token"] for it in scores) == result.text


def test_beta_finds_ollamas_beta_latest(before_ollama, real_ollama):
    result = generate(before_ollama, "completions", STORY, model="beta", max_tokens=1, **GREEDY)

    loaded = requests.get(f"{real_ollama.url}/api/ps", timeout=60).json()["models"]
    assert (result.status, [it["name"] for it in loaded]) == (200, ["beta:latest"])
    wait_until(lambda: contexts(before_ollama) == real_ollama.contexts)
