"""The parsers that we wrote, on any input. A fuzzer can call the `check_` functions too."""

import contextlib
import json
import random
import re

import orjson
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from llm_server.config.schema import Settings
from llm_server.errors import BackendError, InvalidRequest, blaming_the_engine
from llm_server.generation import Generation
from llm_server.generation_options import Options, Tools
from llm_server.llm.chunks import read_chunks
from llm_server.resources.byte_budget import footprint, measure
from llm_server.routes.anthropic.fields import MessageFields
from llm_server.routes.http import body
from llm_server.routes.http.paths import PATH_KEY, PREFIX, PrefixedRoutes, _readings
from llm_server.routes.kobold.handler import KoboldFields
from llm_server.routes.ollama.fields import OllamaChatFields, OllamaGenerateFields
from llm_server.routes.openai.chat import ChatFields
from llm_server.routes.openai.completions import CompletionFields
from llm_server.routes.responses.fields import ResponseFields
from llm_server.routes.retrieval.embeddings import EmbeddingFields
from llm_server.text.fitting import estimate_tokens
from llm_server.text.reply import Reply
from llm_server.wire.framing import LULL, sse_stream
from llm_server.wire.pacing import Pace, Pacer
from llm_server.wire.response_parser import ResponseParser
from tests.support.properties import cuts, parsed_body, seeded, split

DEFAULTS = Settings()
quick = settings(seeded, max_examples=100)


def joined(pieces, most=12):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


def changed(value, dice, replacements):
    """A copy with something else in one place."""
    if not value or not isinstance(value, dict | list) or dice.random() < 0.15:
        return dice.choice(replacements)
    copy = value.copy()
    place = dice.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if dice.random() < 0.1:
        del copy[place]
    else:
        copy[place] = changed(copy[place], dice, replacements)
    return copy


ODD = [None, True, 0, -1, 1.5, 2**63, 1e308, "", "x", "\ud83d", [], [[]], [1], ["x"], {}, {"a": 1}]

# Paths

ROUTES = {"/v1/chat/completions", "/chat/completions", "/v1/models", "/rerank", "/api/chat"}
SEGMENTS = ["/", "/v1", "/api", "/key", "/models", "/chat", "/completions", "/rerank", "/admin"]


def check_path(path, method="POST"):
    environ = {"PATH_INFO": path, "REQUEST_METHOD": method}
    PrefixedRoutes(lambda *_: [], ROUTES, {"/rerank"})(environ, lambda *_: None)
    segments = [it for it in path.split("/") if it]
    if PATH_KEY in environ:
        assert segments[:2] == ["key", environ[PATH_KEY]]
        del segments[:2]
    if PREFIX not in environ:
        assert environ["PATH_INFO"] == path
        return
    route, prefix = environ["PATH_INFO"], environ[PREFIX]
    assert not route.startswith(("/admin/", "/static/")), "These must not get the API's CORS."
    assert all(reading in prefix for reading in _readings(prefix))
    if not route.startswith("/v1/models/"):  # nothing is lost, and the key is gone
        whole = "/".join(segments).encode("latin-1").decode(errors="replace")
        assert f"{prefix}{route.encode('latin-1').decode(errors='replace')}".strip("/") == whole


@quick
@given(joined([*SEGMENTS, "/..", "\n", "\xff", "/a"]), st.sampled_from(["GET", "POST"]))
def test_any_path_is_split_into_a_key_a_prefix_and_a_route(path, method):
    check_path(path, method)


# Bodies

ESCAPES = [r"\ud83d", r"\uDE00", r"\udbff", r"\udc00", r"\ud8zz", r"\u0041", r"\\", "\\", "ud83d"]
HALF = re.compile("[\ud800-\udfff]")


def check_text(content):
    """It is what the standard library reads, with each half character replaced."""
    document = b'{"text":"%b"}' % content
    try:
        expected = json.loads(document, strict=False)["text"]
    except ValueError:
        with pytest.raises(InvalidRequest):
            parsed_body(document)
        return
    text = parsed_body(document, nulls=True)["text"]
    if isinstance(expected, str):
        assert text == expected.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert not HALF.search(text)


@seeded
@given(joined([*ESCAPES, "é", "🦙", "\n", "a"]))
@example(r"\ud83d \ud8zz")  # not hexadecimal, so not ours to mend
def test_half_characters_are_mended_and_nothing_else_changes(text):
    check_text(text.encode())


IMAGE = "data:image/png;base64,AAAA"
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TEXT = {"type": "text", "text": "Hi"}
BODIES = {
    KoboldFields: {"prompt": "Hi", "stop_sequence": ["a"], "logit_bias": {"1": 2}, "top_k": 3},
    CompletionFields: {"prompt": [[1, 2], [3]], "n": 2, "logprobs": 1, "logit_bias": [[1, 2]]},
    EmbeddingFields: {"input": ["a", "b"], "dimensions": 3},
    ChatFields: {
        "messages": [
            {"role": "user", "content": [TEXT, {"type": "image_url", "image_url": {"url": IMAGE}}]},
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "Done"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "response_format": {"type": "json_object"},
    },
    MessageFields: {
        "system": [TEXT],
        "max_tokens": 5,
        "messages": [
            {
                "role": "user",
                "content": [{"type": "image", "source": {"type": "url", "url": IMAGE}}],
            },
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}],
            },
        ],
        "tools": [{"name": "f", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled"},
    },
    ResponseFields: {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"role": "user", "content": [{"type": "input_image", "image_url": IMAGE}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "Done"},
        ],
        "tools": [{"type": "function", **FUNCTION}, {"type": "custom", "name": "g"}],
        "text": {"format": {"type": "json_schema", "name": "s", "schema": {"type": "object"}}},
    },
    OllamaChatFields: {
        "messages": [
            {"role": "user", "content": "Hi", "images": ["iVBORw0KGgo="]},
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
            {"role": "tool", "tool_name": "f", "content": "Done"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "options": {"num_predict": 5, "stop": ["a"]},
    },
    OllamaGenerateFields: {"prompt": "Hi", "system": "Be", "format": "json", "think": "low"},
}


def check_body(fields, content):
    """Returns whether it was taken. What is taken can be measured and sent."""
    try:
        checked = body.validated(fields, parsed_body(content))
        if fields is EmbeddingFields:
            return bool(orjson.dumps(checked.task(DEFAULTS).inputs))
        task = checked.generation(DEFAULTS)
    except InvalidRequest as error:
        assert orjson.dumps([str(error), error.field])
        return False
    assert orjson.dumps(task, default=list)
    assert min(footprint(task), estimate_tokens(task), len(task.features())) >= 0
    return True


@pytest.mark.parametrize("fields", BODIES)
def test_a_body_with_an_odd_value_anywhere_is_taken_or_refused(fields):
    dice = random.Random(0)
    assert check_body(fields, json.dumps(BODIES[fields]).encode())

    for _ in range(500):
        check_body(fields, json.dumps(changed(BODIES[fields], dice, ODD)).encode())


@pytest.mark.parametrize(
    ("value", "least"),
    [({"k" * 10_000: 0}, 10_000), (["🦙" + "a" * 10_000], 40_000), ([[]] * 1000, 56_000)],
)
def test_a_size_includes_names_wide_characters_and_empty_arrays(value, least):
    assert least < measure(value)[0] < 2 * least
    assert footprint(Generation(options=Options(Tools([{"type": value}])))) > least


# Engines' streams

EVENTS = [
    {"choices": [{"index": 0, "delta": {"role": "assistant", "reasoning": "Hm"}}]},
    {"choices": [{"delta": {"content": "a ST"}, "logprobs": {"content": [{"token": "a"}]}}]},
    {
        "choices": [
            {"index": 1, "delta": {"content": [TEXT, {"type": "thinking", "thinking": "b"}]}}
        ]
    },
    {"choices": [{"delta": {"tool_calls": [{"index": 0, **CALL}]}}]},
    {"choices": [{"text": "OP", "finish_reason": "stop", "stop_reason": "STOP"}]},
    {
        "usage": {
            "prompt_tokens": 3,
            "completion_tokens": 4,
            "prompt_tokens_details": {"cached_tokens": 1},
        }
    },
]
LINES = [
    "data:",
    " ",
    "\n",
    "\r\n",
    "{",
    "}",
    '"a":1',
    "[DONE]",
    "event: error",
    "error:",
    "\ufeff",
]


def as_stream(events):
    return b"".join(b"data: %b\n\n" % json.dumps(it).encode() for it in events) + b"data: [DONE]\n"


def check_stream(content, choices=1):
    """Whatever an engine sends is a reply or its own fault: any other error would be a 500."""
    reply = Reply(Generation(prompt="Hi", max_tokens=8, n=choices, stop=("STOP",)))
    deltas = read_chunks(iter([content]), choices, lambda *_: BackendError("failed"), Pace(Pacer()))
    failed = False
    try:
        while True:
            with blaming_the_engine():
                if not (delta := next(deltas, None)):
                    break
            reply.add(delta)
    except BackendError:
        failed = True
    result = reply.finish(failed=failed)
    assert 0 <= result.usage.output <= 8 * choices
    assert orjson.dumps(result)


@pytest.mark.parametrize("choices", [1, 2])
def test_a_stream_with_an_odd_value_anywhere_is_a_reply_or_the_engines_fault(choices):
    dice = random.Random(0)
    for _ in range(1500):
        check_stream(
            as_stream([changed(it, dice, ODD) if dice.random() < 0.3 else it for it in EVENTS]),
            choices,
        )


def check_framing(content, at):
    def read(chunks):
        events = []
        with contextlib.suppress(BackendError):
            events.extend(it for it in sse_stream(chunks) if it is not LULL)
            events.append("whole")
        return events

    assert read(split(content, at)) == read([content])


@quick
@given(joined(LINES, 20), cuts)
def test_even_a_broken_stream_reads_the_same_however_it_is_split(text, at):
    check_framing(text.encode(), at)


HTTP = ["HTTP/1.1 200 OK\r\n", "HTTP/1.1 103 A\r\n", "Transfer-Encoding: chunked\r\n", "\r\n", "a"]


def check_answer(content, at):
    def read(chunks):
        answer = ResponseParser()
        try:
            return b"".join(map(answer.feed, filter(None, chunks))), answer.status, answer.is_whole
        except BackendError:
            return None

    assert read(split(content, at)) == read([content])


@quick
@given(joined([*HTTP, "Content-Length: 1\r\n", "1\r\n", "0\r\n"]), cuts)
def test_even_a_broken_answer_reads_the_same_however_it_is_split(text, at):
    check_answer(text.encode(), at)
