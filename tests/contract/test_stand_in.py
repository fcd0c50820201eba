"""The other tests are worth only as much as the stand-in engine resembles the real ones."""

import itertools
import json

import pytest
import requests

from tests.support.clients import begin, generate, wait_until
from tests.support.engine import Engine, faults, tokenizer, words
from tests.support.recordings import ENGINE_FOLDERS, engine_exchanges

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
