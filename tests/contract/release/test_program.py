"""A program that extends a release with its own handlers and engines still serves."""

import contextlib
import re
import sys

import pytest

from tests.contract.release.pinned import releases
from tests.support.clients import APIS, begin, generate
from tests.support.engine import Engine, faults, words
from tests.support.ports import HOST
from tests.support.server import Server
from tests.support.services import Redis

# Each model is served by one of the program's two engines, which both put text in capitals.
MODES = {"subclassed": "vllm", "wrapped": "openai"}
CALL = {"id": "call_1", "type": "function", "function": {"name": "roll", "arguments": '{"d":20}'}}
CALL_PIECES = [
    {"tool_calls": [CALL | {"index": 0, "function": {"name": "roll", "arguments": '{"d"'}}]},
    {"tool_calls": [{"index": 0, "function": {"arguments": ":20}"}}]},
]
THOUGHTFUL = [{"reasoning": "let me"}, {"reasoning": " see"}, "rolling", *CALL_PIECES]
THOUGHTFUL_EXTRA = {"reasoning": "LET ME SEE", "tool_calls": [CALL]}
THOUGHTFUL_PIECES = [{"reasoning": "LET ME"}, {"reasoning": " SEE"}, *CALL_PIECES]

on_both_engines = pytest.mark.parametrize("model", MODES)
blocking_and_streamed = pytest.mark.parametrize("live", [False, True], ids=["blocking", "streamed"])


@pytest.fixture(scope="module", params=releases("program.py"))
def running(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        redis = Redis(tmp_path_factory.mktemp("redis"))
        stack.callback(redis.kill)
        engines = {model: stack.enter_context(Engine(model=model)) for model in MODES}
        cluster = [engines[model].entry(mode=mode, name=model) for model, mode in MODES.items()]
        config = {"redis_url": redis.start().url, "default_model": "subclassed"}
        server = stack.enter_context(Server(*cluster, concurrent_gens=1, **config))
        gunicorn = [sys.executable, "-m", "gunicorn", "--no-control-socket", "-k", "gevent"]
        gunicorn += ["-b", f"{HOST}:{server.port}", "--pythonpath", request.param, "program:app"]
        yield server.start(command=gunicorn), engines


@pytest.fixture
def server(running):
    return running[0]


@pytest.fixture
def model():
    return "subclassed"


@pytest.fixture
def engine(running, model):
    running[1][model].reset()
    return running[1][model]


def story(server, model, **fields):
    return begin(server, "completions", path="/story", model=model, **fields)


def take(text, finish_reason, index=0, extra=None):
    fields = {"index": index, "text": text, "finish_reason": finish_reason}
    return fields | {"extra": extra or {}, "logprobs": None}


@on_both_engines
def test_it_serves_a_blocking_reply_and_logs_it(server, engine, model):
    result = story(server, model, max_tokens=3, temp=0.5).finish()

    assert (result.status, result.headers["Content-Type"]) == (200, "application/json")
    assert result.body["takes"] == [take(" W0 W1 W2", "length")]
    assert engine.last.body["temperature"] == 0.5
    row = server.row_of(result)
    assert (row["api"], row["outcome"], row["response"]) == ("story", "served", " W0 W1 W2")


@on_both_engines
def test_it_streams_only_released_events(server, engine, model):
    result = story(server, model, max_tokens=3, live=True).finish()

    assert [event["kind"] for event in result.events] == ["delta", "delta", "delta", "finished"]
    assert result.pieces == [" W0", " W1", " W2"]
    assert result.body["takes"] == [take(" W0 W1 W2", "length")]


@pytest.mark.parametrize("api", APIS)
def test_its_engine_serves_the_built_in_apis(server, engine, api):
    assert generate(server, api).text == words(5).upper()


@on_both_engines
def test_stop_strings_cut_what_its_engine_yields(server, engine, model):
    result = story(server, model, stop=["1 W2"], live=True).finish()

    assert result.text == " W0 W"
    assert result.body["takes"] == [take(" W0 W", "stop")]


@on_both_engines
@blocking_and_streamed
def test_finished_has_reasoning_tool_calls_and_usage_details(server, engine, model, live):
    engine.reply(*THOUGHTFUL, usage=(11, 7))

    finished = story(server, model, max_tokens=20, live=live).finish().body

    assert finished["takes"] == [take("ROLLING", "tool_calls", extra=THOUGHTFUL_EXTRA)]
    assert finished["usage"] == {
        "prompt_tokens": 11,
        "completion_tokens": 7,
        "total_tokens": 18,
        "prompt_tokens_details": {"cached_tokens": 2, "audio_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 1},
    }


@on_both_engines
def test_deltas_carry_pieces_of_reasoning_and_tool_calls(server, engine, model):
    engine.reply(*THOUGHTFUL)

    *deltas, _ = story(server, model, max_tokens=20, live=True).finish().events

    assert [delta["kind"] for delta in deltas] == ["delta"] * 5
    assert [delta["text"] for delta in deltas] == ["", "", "ROLLING", "", ""]
    assert [delta["extra"] for delta in deltas if not delta["text"]] == THOUGHTFUL_PIECES
    assert not deltas[2]["extra"]


@blocking_and_streamed
def test_each_choice_has_its_index_and_logprobs(server, engine, model, live):
    def tokens(part):
        return [entry["token"] for entry in part["logprobs"]["content"]]

    result = story(server, model, max_tokens=2, takes=2, odds=True, live=live).finish()

    *deltas, finished = result.events
    takes = [(it["index"], it["text"], tokens(it)) for it in finished["takes"]]
    assert takes == [(index, " W0 W1", [" w0", " w1"]) for index in (0, 1)]
    streamed = [(index, [token]) for token in (" w0", " w1") for index in (0, 1)]
    assert [(it["index"], tokens(it)) for it in deltas] == (streamed if live else [])


@blocking_and_streamed
def test_the_job_reads_as_it_did(server, engine, model, live):
    result = story(server, model, max_tokens=2, live=live, ip="192.0.2.5").finish()

    assert result.body["job"] == {
        "id": result.headers["X-Request-Id"],
        "api": "story",
        "url": "/story",
        "model": model,
        "address": "192.0.2.5",
        "max_tokens": 2,
        "text": " W0 W1",
        "tokens": 2,
        "ended": True,
        "cancellation": None,
        "position": 0,
        "backend_label": model,
        "backend_url": engine.url,
        "backend_status": 200,
    }
    times = result.body["times"]
    assert times["received"] == server.row_of(result)["timestamp"]
    assert 0 < times["started"] <= times["first_token"]
    assert times["queue_time"] >= 0
    assert (times["estimated_wait"], result.headers["X-Wait"]) == (0, "0")


def test_a_waiting_stream_is_kept_alive_with_sse_comments(server, engine, model):
    gate = engine.hold()
    with story(server, model, live=True) as first:
        gate.wait()
        with story(server, model, live=True) as second:
            assert first.read_comment() == "working"
            queued = next(it for it in iter(second.read_comment, None) if it != "working")
            gate.release()
            results = [first.finish(), second.finish()]

    assert re.fullmatch(r"queued position=1 wait=\d+s", queued)
    assert results[1].body["times"]["estimated_wait"] > 0
    for result in results:
        assert result.headers["Content-Type"] == "text/event-stream; charset=utf-8"
        assert result.headers["Cache-Control"] == "no-cache"
        assert result.headers["X-Accel-Buffering"] == "no"
        assert [event["kind"] for event in result.events] == ["delta"] * 5 + ["finished"]


def test_a_refusal_is_rendered_in_its_dialect(server):
    response = server.post("/story", {"live": True})

    assert response.status_code == 400
    assert response.json() == {"sorry": "invalid_request", "field": "prompt"}


@on_both_engines
def test_a_reply_that_is_cut_off_ends_in_failed(server, engine, model):
    # A refusal, because after a crash the backend would rest and the next test would wait.
    engine.fail(faults.ErrorEvent(after=2, message="No more.", status=400))

    result = story(server, model, live=True).finish()

    assert result.pieces == [" W0", " W1"]
    assert result.body == {"kind": "failed", "code": "generation_failed", "so_far": " W0 W1"}


@on_both_engines
def test_a_client_that_leaves_stops_its_engine(server, engine, model):
    engine.hold(after=1)

    with story(server, model, live=True) as call:
        assert call.read() == " W0"

    engine.wait_running(0)
    assert server.row_of(call.result)["outcome"] == "cancelled"


def test_a_kobold_subclass_builds_on_render(server, engine):
    engine.reply("one", " two", usage=(4, 2))

    result = generate(server, path="/signed-kobold")

    counts = {"prompt_tokens": 4, "completion_tokens": 2}
    assert result.body == {
        "results": [{"text": "ONE TWO", "finish_reason": "stop", **counts}],
        "signed": "ONE TWO",
    }


def test_a_kobold_subclass_builds_on_render_event(server, engine):
    engine.reply("one", " two")

    result = generate(server, "kobold-sse", path="/signed-kobold", live=True)

    assert result.events == [
        {"token": "<ONE>"},
        {"token": "< TWO>"},
        {"token": " (2 tokens)"},
        {"token": "", "finish_reason": "stop"},
    ]


def test_a_kobold_subclass_passes_on_a_failure(server, engine):
    engine.fail(faults.ErrorEvent(after=1, message="No more.", status=400))

    result = generate(server, "kobold-sse", path="/signed-kobold", live=True)

    assert result.text.startswith("< W0>\n\n[Error 503: ")
    assert result.finish_reason == "error"


def test_a_chat_subclass_builds_on_render_choice(server, engine):
    engine.reply(*THOUGHTFUL)

    result = generate(server, "chat", path="/signed-chat", max_tokens=20)

    assert result.body["choices"] == [
        {
            "index": 0,
            "message": {"role": "assistant", "content": "ROLLING", **THOUGHTFUL_EXTRA},
            "signed": ["ROLLING", THOUGHTFUL_EXTRA],
            "logprobs": None,
            "finish_reason": "tool_calls",
        }
    ]


def test_a_chat_subclass_builds_on_render_delta(server, engine):
    engine.reply(*THOUGHTFUL)

    result = generate(server, "chat-stream", path="/signed-chat", max_tokens=20)

    first, second, *calls = THOUGHTFUL_PIECES
    chunks = [event["choices"][0] for event in result.events]
    assert [(chunk["delta"], chunk["signed"]) for chunk in chunks] == [
        (first | {"role": "assistant"}, ["", first]),
        (second, ["", second]),
        ({"content": "ROLLING"}, ["ROLLING", {}]),
        *((piece, ["", piece]) for piece in calls),
        ({}, ["", {}]),
    ]
    assert (result.finish_reason, result.complete) == ("tool_calls", True)


def test_a_method_that_it_assigns_to_one_of_our_handlers_is_called(server, engine):
    assert generate(server, "completions").body["stamp"] == "length"
