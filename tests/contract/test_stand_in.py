"""The other tests are worth only as much as the stand-in engine resembles the real ones."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.support.clients import begin, generate, wait_until
from tests.support.engine import Engine, faults, tokenizer, words
from tests.support.recordings import ENGINE_FOLDERS, FOLDER, engine_exchanges

SERVED = {
    "vllm": {"model": "smollm2", "context": 2048},
    "llamacpp": {"model": "smollm2", "context": 2048, "slots": 2},
    "openai": {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "context": 8192},
}
TOPICS = ("discovery", "tokenize", "refusals", "samplers", "chat", "completions", "continuation")
NOT_MODELLED = {"temperature_negative_sampling_stream"}  # needs `generation_config`'s meaning
# Always null in the recordings, and read by nobody.
UNUSED_KEYS = {"token_ids", "prompt_token_ids", "prompt_logprobs", "routed_experts"}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

CASES = [
    pytest.param(flavour, name, case, id=f"{flavour}-{topic}-{name}")
    for flavour in ENGINE_FOLDERS
    for topic in TOPICS
    for name, case in engine_exchanges(flavour, topic).items()
    if name not in NOT_MODELLED
]


def events_of(body):
    lines = [block.removeprefix("data: ") for block in body.split("\n\n") if block]
    return [line if line.startswith("[") else json.loads(line) for line in lines]


def replies_of(case):
    """The recorded JSON: a stream's events, or the one body."""
    is_stream = case["body"].startswith("data: ")
    events = events_of(case["body"]) if is_stream else [json.loads(case["body"])]
    return [event for event in events if isinstance(event, dict)]


def script_like(engine, case):
    """Have the reply end for the recorded reason, with tool calls if it had any."""
    choices = [choice for reply in replies_of(case) for choice in reply.get("choices", [])]
    reason = next(filter(None, (choice.get("finish_reason") for choice in choices)), "length")
    deltas = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    calls = [delta for delta in deltas if delta.get("tool_calls")]
    stop = case["request"]["json"].get("stop")
    if calls:
        for delta in calls:
            delta["tool_calls"][0].setdefault("index", 0)
        engine.reply(*calls, finish_reason=reason)
    elif reason == "stop" and stop:
        engine.reply(" one", " two", stop if isinstance(stop, str) else stop[0])
    elif reason == "stop":
        engine.reply(length=2)
    elif stop:
        engine.reply(*[" on"] * 50)  # the default reply holds "w", a recorded stop string


def framing(event):
    """An event or body, but for the model's words and the figures."""
    if isinstance(event, str):
        return event
    if "choices" not in event:
        return error_shape(event)

    def outline(choice):
        message = choice.get("delta") or choice.get("message") or {}
        return (
            sorted(set(choice) - UNUSED_KEYS),
            sorted(message),
            message.get("content", "") is None,
            sorted(choice.get("logprobs") or {}),
            choice.get("finish_reason"),
        )

    choices = [outline(choice) for choice in event["choices"]]
    return event["object"], event["model"], choices, sorted(event.get("usage") or {})


def stream_framing(body):
    """The kinds of event in order, a run of one kind counting once."""
    events = [event for event in events_of(body) if event != "[...]"]
    return [kind for kind, _ in itertools.groupby(map(framing, events))]


def error_shape(body):
    return {
        key: sorted(value) if isinstance(value, dict) else type(value).__name__
        for key, value in body.items()
    }


def kinds_per_choice(body):
    """With several choices the order is chance, so only the kinds are compared."""
    return sorted({repr(kind) for kind in stream_framing(body)})


@pytest.mark.parametrize(("flavour", "name", "case"), CASES)
def test_it_answers_like_the_recorded_engine(flavour, name, case):
    sent = case["request"]
    generates = sent["path"] in (CHAT, COMPLETIONS) and case["status"] == 200
    healthy = name != "health_while_loading"
    with Engine(flavour, api_key="test-key", healthy=healthy, **SERVED[flavour]) as engine:
        if generates:
            script_like(engine, case)
        data = json.dumps(sent["json"]) if "json" in sent else sent.get("body")
        response = requests.request(
            sent["method"], engine.url + sent["path"], headers=sent["headers"], data=data, timeout=9
        )
    body = response.content.decode()

    assert response.status_code == case["status"], body
    if case["body"].startswith("data: "):
        recorded_headers = {name.lower(): value for name, value in case["headers"].items()}
        assert response.headers["Content-Type"] == recorded_headers["content-type"]
        compare = kinds_per_choice if sent["json"].get("n", 1) > 1 else stream_framing
        assert compare(body) == compare(case["body"])
    elif generates:
        assert framing(response.json()) == framing(json.loads(case["body"]))
    elif case["status"] != 200 and case["body"].startswith("{"):
        assert error_shape(response.json()) == error_shape(json.loads(case["body"]))
    elif case["status"] != 200:
        assert body == case["body"]
    elif case["body"].startswith("{") and "abridged" not in case:
        assert set(response.json()) <= set(json.loads(case["body"]))


def complete(engine, prompt="Hello", **options):
    return begin(engine, "completions-stream", prompt, path=COMPLETIONS, **options)


@pytest.mark.parametrize("text", ["", "two  blanks\n", "an unreasonably long word", " 🦙é\0 "])
def test_the_tokenizer_is_reversible(text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("cut", range(3, len(words(12))))
def test_another_engine_continues_the_default_reply_from_anywhere(make_engine, cut):
    whole = words(12)
    rest = complete(make_engine(length=12), "Hello" + whole[:cut], max_tokens=50).finish()

    assert whole[:cut] + rest.text == whole


@pytest.mark.parametrize("flavour", ["vllm", "llamacpp"])
def test_a_chat_is_continued(make_engine, flavour):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": words(3)}]
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    result = generate(make_engine(flavour), "chat-stream", path=CHAT, messages=messages, **flags)

    assert result.text == words(5, start=3)


def test_scripts_apply_in_turn_then_by_word_then_to_all(engine):
    engine.reply("by word", when="magic")
    engine.reply("for all")
    engine.reply("first", times=1)
    engine.reply("second", times=1)

    texts = [complete(engine, prompt).finish().text for prompt in ("a", "b", "magic", "c")]

    assert texts == ["first", "second", "by word", "for all"]


def test_a_gate_holds_generations_and_notices_who_leaves(engine):
    gate = engine.hold(after=2)
    staying, leaving = complete(engine), complete(engine)
    assert staying.read(2) == words(2)
    gate.wait(2)

    leaving.drop()
    wait_until(lambda: engine.cancelled and gate.held == 1, timeout=2)
    gate.release()

    assert staying.finish().text == words(5)
    assert (engine.peak, engine.running) == (2, [])


@pytest.mark.parametrize(
    "fault", [faults.Die(2), faults.EndEarly(2), faults.ErrorEvent(2), faults.CutOff(2)], ids=repr
)
def test_a_fault_breaks_one_stream_after_its_tokens(engine, fault):
    engine.fail(fault, times=1)

    broken, whole = complete(engine).finish(), complete(engine).finish()

    assert (broken.text, broken.finish_reason) == (words(2), None)
    assert (whole.text, whole.finish_reason) == (words(5), "length")


def test_a_silent_engine_can_keep_sending_comments(engine):
    engine.fail(faults.Silence(after=1, comments=True))
    with complete(engine) as call:
        assert (call.read(), call.read_comment()) == (words(1), "keep-alive")
    engine.wait_running(0, timeout=2)


def test_a_reused_connection_is_reset_unread(make_engine):
    engine = make_engine(resets_reused_connections=True)
    with requests.Session() as session:
        assert session.get(f"{engine.url}/health").ok
        with pytest.raises(requests.ConnectionError):
            session.get(f"{engine.url}/health")

    assert (len(engine.requests), engine.resets) == (1, 1)


def test_legacy_vllm_repeats_the_prompt_and_all_text_so_far(make_engine):
    url = make_engine("vllm-legacy").url + "/generate"
    stream = requests.post(url, json={"prompt": "Hi", "max_tokens": 2, "stream": True})

    assert stream.content == b'{"text": ["Hi w0"]}\0{"text": ["Hi w0 w1"]}\0'
    assert requests.post(url, json={"prompt": "Hi", "seed": 1}).status_code == 500


@pytest.mark.parametrize("separate", [False, True])
def test_oobabooga_streams_over_its_websocket_until_the_caller_leaves(make_engine, separate):
    engine = make_engine("oobabooga", separate_stream_port=separate)
    result = generate(engine.stream_url, "websocket", "Hello" * 20000)
    assert (result.text, result.complete) == (words(5), True)

    gate = engine.hold()
    with begin(engine.stream_url, "websocket"):
        gate.wait()
    wait_until(lambda: engine.cancelled, timeout=2)


def test_an_engine_process_dies_mid_stream_and_comes_back_on_its_port(make_engine_process):
    engine = make_engine_process(hold_after=2)
    call = complete(engine)
    engine.wait_held()

    engine.kill()
    assert (call.finish().text, call.result.complete) == (words(2), False)

    engine.start(hold_after=None)
    assert complete(engine).finish().text == words(5)


def test_moderation_flags_each_input_that_holds_its_word(moderation):
    reply = requests.post(moderation.url, json={"input": ["fine", "a forbidden thing"]}).json()

    assert [result["flagged"] for result in reply["results"]] == [False, True]


OLLAMA, DEFAULT, ROUTER = "ollama-0.24.0", "llama.cpp-9222-default", "llama.cpp-9222-router"
DEFAULT_FLAGS = {"shared_pool": True, "refuses_images": True, "has_metrics": False}
SMOLLM = {"trained_context": 8192, "capabilities": ["completion"]}
OLLAMA_MODELS = {"beta": SMOLLM, "alpha:135m": SMOLLM | {"num_ctx": 512}}
HELLO = [{"role": "user", "content": "Hi"}]


def recorded(folder, topic):
    def expand(value):
        return value["$repeat"] * value["times"] if "$repeat" in value else value

    path = FOLDER / "engines" / folder / f"{topic}.json"
    return json.loads(path.read_text(encoding="utf-8"), object_hook=expand)


def as_recorded(folder, topic="", **quirks):
    if folder == OLLAMA:
        models = {"empty": {}, "abilities": {"able": {}}}.get(topic, OLLAMA_MODELS)
        return Engine("ollama", context=4096, quirks={"models": models} | quirks)
    if folder == ROUTER:
        quirks = {"models": {"alpha": 512, "beta": 1024}} | quirks
    return Engine("llamacpp", model="smollm2", context=512, quirks=DEFAULT_FLAGS | quirks)


def send(engine, case):
    sent = case["request"]
    data = json.dumps(sent["json"]) if "json" in sent else sent.get("body")
    url = engine.url + sent["path"]
    return requests.request(sent["method"], url, headers=sent["headers"], data=data, timeout=9)


def lines_of(body):
    return [json.loads(line) for line in body.splitlines() if line != "[...]"]


def native_framing(body):
    """The kinds of line in one of Ollama's replies, a run of one kind counting once."""

    def outline(event):
        message = event.get("message", {})
        calls = [(sorted(call), call["function"]) for call in message.get("tool_calls", [])]
        keys = sorted(key for key in event if not key.endswith("_duration"))
        logprobs = [sorted(entry) for entry in event.get("logprobs", [])]
        return keys, sorted(message), calls, logprobs, event["model"], event.get("done_reason")

    return [kind for kind, _ in itertools.groupby(map(outline, lines_of(body)))]


def script_like_ollama(engine, case):
    events = lines_of(case["body"])
    message = events[0].get("message", {})
    stops = case["request"]["json"].get("options", {}).get("stop", [])
    if calls := message.get("tool_calls"):
        function = calls[0]["function"]
        parts = [{"name": function["name"]}, {"arguments": json.dumps(function["arguments"])}]
        engine.reply(*({"tool_calls": [{"index": 0, "function": part}]} for part in parts))
    elif "thinking" in message:
        engine.reply(*[{"reasoning_content": "Hm"}] * 5)
    elif events[-1].get("done_reason") == "stop":
        engine.reply(" one", " two", *stops)
    else:
        engine.reply()


def assert_within(ours, real):
    """Whatever the stand-in says, the real one said too, in the same place and type."""
    assert type(ours) is type(real), (ours, real)
    if isinstance(ours, dict):
        assert set(ours) <= set(real)
        for key, value in ours.items():
            assert_within(value, real[key])
            if key in {"id", "name", "value", "n_ctx", "context_length", "total_slots", "role"}:
                assert value == real[key]
    elif isinstance(ours, list) and ours and isinstance(ours[0], dict):
        for pair in zip(ours, real, strict=True):
            assert_within(*pair)


def assert_answers_like(engine, name, case):
    path, real = case["request"]["path"], case["body"]
    is_native = path in ("/api/chat", "/api/generate") and case["status"] == 200
    if is_native:
        script_like_ollama(engine, case)
    response = send(engine, case)
    body = response.content.decode()

    assert response.status_code == case["status"], (name, body)
    media_type = case["headers"]["Content-Type"].partition(";")[0]
    assert response.headers["Content-Type"].partition(";")[0] == media_type, name
    if is_native:
        assert native_framing(body) == native_framing(real), name
    elif real.startswith("data: "):
        assert stream_framing(body) == stream_framing(real), name
    elif not real.startswith(("{", "[")):
        assert body == real, name
    elif case["status"] != 200:
        assert name == "bad_json" or response.json() == json.loads(real), name
    elif path in (CHAT, COMPLETIONS):
        assert framing(response.json()) == framing(json.loads(real)), name
    else:
        assert_within(response.json(), json.loads(real))


OLLAMA_TOPICS = ("empty", "discovery", "generate", "chat", "abilities", "refusals", "context")


@pytest.mark.parametrize(
    ("folder", "topic"),
    [*((OLLAMA, topic) for topic in OLLAMA_TOPICS), (DEFAULT, "discovery"), (ROUTER, "discovery")],
)
def test_it_answers_and_loads_like_the_recorded_engine(folder, topic):
    """In order and on one engine, since what is loaded carries over."""
    with as_recorded(folder, topic) as engine:
        for name, case in recorded(folder, topic).items():
            if name == "render_only":  # a debugging aid
                continue
            assert_answers_like(engine, name, case)
            # The real one unloads a moment after it answers.
            if "observed" in case and name != "keep_alive_0_unloads":
                held = [[model, one.context] for model, one in engine.memory.loaded.items()]
                state = held if folder == OLLAMA else engine.loaded
                assert state == case["observed"]["loaded_after"], name


@pytest.mark.parametrize(
    "name",
    ["prompt_is_cut", "prompt_shift_false", "reply_runs_past_the_context", "reply_shift_false"],
)
def test_ollama_cuts_as_much_as_the_real_one(name):
    case = recorded(OLLAMA, "context")[name]
    with as_recorded(OLLAMA) as engine:
        ours, real = lines_of(send(engine, case).text)[-1], lines_of(case["body"])[-1]

    for count in ("prompt_eval_count", "eval_count"):
        assert ours[count] == real[count]


def start(pool, engine, path, **body):
    return pool.submit(requests.post, engine.url + path, json=body, timeout=9)


def test_ollama_finishes_a_reply_before_it_swaps():
    with as_recorded(OLLAMA, load_delay=0.1) as engine, ThreadPoolExecutor() as pool:
        gate = engine.hold(after=1, times=1)
        asked = {"prompt": "Hi", "options": {"num_predict": 3}}
        first = start(pool, engine, "/api/generate", model="alpha:135m", **asked)
        gate.wait()
        second = start(pool, engine, "/api/generate", model="beta", **asked)
        wait_until(lambda: len(engine.requests) == 2)
        assert engine.loaded == ["alpha:135m"]
        released_at = time.monotonic()
        gate.release()

        assert [lines_of(call.result().text)[-1]["eval_count"] for call in (first, second)] == [
            3,
            3,
        ]
        assert time.monotonic() - released_at >= 0.1
        assert engine.loads == ["alpha:135m", "beta:latest"]


@pytest.mark.parametrize("kind", ["replies", "blocking"])
def test_a_full_pool_fails_every_reply_as_recorded(kind):
    cases = [case for name, case in recorded(DEFAULT, "pool").items() if name.startswith(kind)]
    with as_recorded(DEFAULT) as engine, ThreadPoolExecutor(4) as pool:
        gate = engine.hold(after=28 if kind == "replies" else 0)  # 4 * (100 + 28) fills it
        calls = [pool.submit(send, engine, case) for case in cases]
        gate.wait(len(cases))
        gate.release()

        for case, response in zip(cases, (call.result() for call in calls), strict=True):
            assert response.status_code == case["status"]
            assert events_of(response.text)[-1] == events_of(case["body"])[-1]


def test_the_router_cuts_off_a_running_reply_to_load_another_model():
    cases = recorded(ROUTER, "eviction")
    with as_recorded(ROUTER) as engine, ThreadPoolExecutor() as pool:
        gate = engine.hold(after=2, times=1)
        running = pool.submit(send, engine, cases["running_reply"])
        gate.wait()
        assert_answers_like(engine, "other_model", cases["other_model"])
        gate.release()

        ours, real = running.result().text, cases["running_reply"]["body"]
        assert ours.rpartition("\n\n")[2] == real.rpartition("\n\n")[2]


def test_the_router_gives_up_a_load_for_another_model():
    cases = recorded(ROUTER, "eviction")
    with as_recorded(ROUTER, load_delay=60) as engine, ThreadPoolExecutor() as pool:
        loading = pool.submit(assert_answers_like, engine, "beta", cases["while_loading_beta"])
        wait_until(lambda: engine.loads)
        engine.quirks.load_delay = 0
        assert_answers_like(engine, "alpha", cases["while_loading_alpha"])
        loading.result()


def name_of(engine):
    return requests.get(f"{engine.url}/v1/models").json()["data"][0]["id"]


@pytest.mark.parametrize("way", ["chat", "chat-stream", "completions", "completions-stream"])
@pytest.mark.parametrize("flavour", ["ollama", "sglang", "tabbyapi", "koboldcpp", "hosted"])
def test_every_flavour_speaks_openai(make_engine, flavour, way):
    engine = make_engine(flavour)
    path = CHAT if way.startswith("chat") else COMPLETIONS
    result = generate(engine, way, path=path, model=name_of(engine))

    assert (result.text, result.finish_reason) == (words(5), "length")


@pytest.mark.parametrize(
    ("flavour", "flags"),
    [
        ("sglang", {"continue_final_message": True}),
        ("tabbyapi", {"continue_final_message": True, "add_generation_prompt": False}),
        ("koboldcpp", {}),
        ("ollama", {}),
    ],
)
def test_each_continues_a_chat_in_its_own_way(make_engine, flavour, flags):
    messages = [*HELLO, {"role": "assistant", "content": words(3)}]
    asked = {"model": "test-model", "messages": messages} | flags

    assert generate(make_engine(flavour), "chat-stream", path=CHAT, **asked).text == words(5, 3)


@pytest.mark.parametrize(
    ("flavour", "path", "field", "count"),
    [
        ("sglang", "/tokenize", "prompt", "count"),
        ("tabbyapi", "/v1/token/encode", "text", "length"),
        ("koboldcpp", "/api/extra/tokencount", "prompt", "value"),
    ],
)
def test_each_counts_tokens_on_its_own_route(make_engine, flavour, path, field, count):
    engine = make_engine(flavour)

    assert requests.post(engine.url + path, json={field: words(7)}).json()[count] == 7
    assert len(engine.tokenizer_calls) == 1


@pytest.mark.parametrize(
    ("flavour", "status"), [("sglang", 400), ("tabbyapi", 400), ("hosted", 400), ("koboldcpp", 200)]
)
def test_only_koboldcpp_cuts_a_long_prompt_in_silence(make_engine, flavour, status):
    engine = make_engine(flavour, context=100)
    body = {"model": "test-model", "prompt": " a" * 200, "max_tokens": 10}

    assert requests.post(engine.url + COMPLETIONS, json=body).status_code == status
    assert engine.prompts == ([" a" * 90] if status == 200 else [])


def test_a_hosted_api_has_only_the_routes_and_fields_it_is_given(make_engine):
    quirks = {"base_path": "/v3", "model_list": "array", "refused_fields": ["max_tokens"]}
    engine = make_engine("hosted", quirks=quirks | {"more_models": 300})
    base, chat = engine.entry()["backend_url"], {"model": "test-model", "messages": HELLO}

    assert len(requests.get(f"{base}/models").json()) == 301
    assert [requests.get(engine.url + path).ok for path in ("/health", "/v1/models")] == [False] * 2
    refused = requests.post(f"{base}/chat/completions", json=chat | {"max_tokens": 2})
    assert refused.json()["error"]["param"] == "max_tokens"
    assert requests.post(f"{base}/chat/completions", json=chat | {"max_completion_tokens": 2}).ok


def test_vllm_lists_and_serves_extra_models(make_engine):
    engine = make_engine(quirks={"loras": ["tuned"], "embedding_model": "bge"})
    listed = requests.get(f"{engine.url}/v1/models").json()["data"]
    reply = requests.post(engine.url + COMPLETIONS, json={"model": "tuned", "prompt": "Hi"})

    assert [model["id"] for model in listed] == ["bge", "test-model", "tuned"]
    assert (listed[2]["parent"], listed[2]["max_model_len"]) == ("test-model", None)
    assert reply.json()["model"] == "tuned"


@pytest.mark.more_engines
@pytest.mark.parametrize(
    ("fixture", "folder", "name"),
    [
        ("real_ollama", OLLAMA, "tags"),
        ("real_llama_default", DEFAULT, "props"),
        ("real_llama_router", ROUTER, "props"),
    ],
)
def test_the_real_engine_is_still_the_recorded_one(request, fixture, folder, name):
    case = recorded(folder, "discovery")[name]
    answer = send(request.getfixturevalue(fixture), case).json()

    assert_within(json.loads(case["body"]), answer)
