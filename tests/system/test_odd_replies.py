"""A reply that is complete is served, however it is framed and whatever its chunks lack."""

import codecs
import gzip
import json
import zlib

import pytest

from tests.support.clients import APIS, begin, generate, wait_until
from tests.support.engine import words
from tests.support.engine.faults import Fault
from tests.support.engine.flavours.compatible import DONE, sse
from tests.support.engine.wire import Connection
from tests.support.oddities import Raw, chunk, deltas, text_event
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("odd_replies")
engine, server = shared_server()

HINTS = b"HTTP/1.1 103 Early Hints\r\nLink: </style.css>; rel=preload\r\n\r\n"
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]


def events(generation, finish_reason="stop"):
    return [text_event(generation, "Hi"), text_event(generation, " there", finish_reason)]


def stream(generation, finish_reason="stop", end=DONE):
    return b"".join(map(sse, events(generation, finish_reason))) + end


def spread(generation):
    texts = (json.dumps(event, indent=1).replace("\n", "\ndata: ") for event in events(generation))
    return "".join(f"data: {text}\n\n" for text in texts).encode() + DONE


def whole(generation):
    body = json.dumps(text_event(generation, "Hi there", "stop"), indent=2)
    return body.replace('"delta"', '"message"').encode()


JSON = {"Content-Type": "application/json"}
FRAMINGS = {
    "no finish reason": Raw(lambda it: stream(it, None)),
    "an unknown finish reason": Raw(lambda it: stream(it, "eos_token")),
    "no DONE": Raw(lambda it: stream(it, end=b"")),
    "103": Raw(stream, before=HINTS * 2),
    "100": Raw(stream, before=b"HTTP/1.1 100 Continue\r\n\r\n"),
    "gzip": Raw(lambda it: gzip.compress(stream(it)), {"Content-Encoding": "gzip"}),
    "deflate": Raw(lambda it: zlib.compress(stream(it)), {"Content-Encoding": "deflate"}),
    "bare JSON": Raw(whole, JSON),
    "padded JSON": Raw(lambda it: b"\n \n  " + whole(it), JSON),
    "several lines": Raw(spread),
    "BOM": Raw(lambda it: codecs.BOM_UTF8 + stream(it)),
    "CRLF": Raw(lambda it: stream(it).replace(b"\n", b"\r\n")),
}


@pytest.mark.parametrize("framing", FRAMINGS)
def test_odd_framing_gives_a_whole_reply_and_keeps_the_connection(server, engine, framing):
    engine.fail(FRAMINGS[framing])

    results = [generate(server, api) for api in APIS]

    assert {(it.text, it.error, it.complete) for it in results} == {("Hi there", None, True)}
    assert {it.finish_reason for it in results if it.status == 200} == {"stop"}
    assert len(engine.generations) == len(APIS)
    assert len({it.request.connection_id for it in engine.generations}) == 1


@pytest.mark.parametrize("finish_reason", ["stop", None])
def test_a_body_left_open_after_done_is_not_waited_for(server, engine, finish_reason):
    engine.fail(Raw(lambda it: stream(it, finish_reason), stays_open=True))

    for api in APIS:  # the server's own timeouts are longer than the client's
        result = generate(server, api, timeout=15)
        assert (result.text, result.error, result.complete) == ("Hi there", None, True)


def test_a_reply_with_no_finish_reason_that_used_all_its_tokens_ended_by_length(server, engine):
    engine.fail(Raw(lambda it: stream(it, None)))

    assert generate(server, "chat", max_tokens=2).finish_reason == "length"


def test_an_engine_that_sends_a_103_before_every_answer_is_served(make_server, engine, monkeypatch):
    head = Connection.head
    monkeypatch.setattr(Connection, "head", lambda *arguments: HINTS + head(*arguments))
    server = make_server(engine, wait="port")

    assert generate(server).text == words(5)
    assert server.post("/api/extra/tokencount", {"prompt": "a b c"}).json()["value"] == 3


def test_a_stream_that_breaks_off_is_still_a_failure(make_server, make_engine):
    begun = chunk({"content": "Hi"})
    breaks = [
        Raw(begun),
        Raw(begun + b'data: {"choices": [\n\n' + DONE),
        Raw(gzip.compress(begun + DONE)[:-15], {"Content-Encoding": "gzip"}),
        Raw(b'{"choices": [{"message": {"content": "Hi', JSON),
        Raw(begun + b'error: {"code": 500, "message": "Out of memory"}\n\n' + DONE),
    ]
    engines = [make_engine(model=f"m{at}") for at in range(len(breaks))]
    server = make_server(*engines)

    for engine, fault in zip(engines, breaks, strict=True):
        wait_until(lambda name=engine.model: server.get(f"/{name}/api/v1/model").ok)
        engine.fail(fault)
        result = generate(server, "chat", model=engine.model, tools=TOOLS)
        assert (result.status, len(engine.generations)) == (503, 1), fault


@pytest.fixture(params=["blocking", "streamed"])
def chat(request, server):
    """Returns the choice that OpenAI's SDK makes of a reply."""
    completions = server.openai().chat.completions

    def ask(**fields):
        fields = {"model": "test-model", "messages": HELLO, "max_tokens": 50} | fields
        if request.param == "blocking":
            return completions.create(**fields).choices[0]
        with completions.stream(**fields) as events:
            return events.until_done().current_completion_snapshot.choices[0]

    return ask


def call(arguments, name="tide", **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


def more(arguments, **fields):
    return {"function": {"arguments": arguments}, **fields}


DOVER, CALAIS = '{"port":"Dover"}', '{"port":"Calais"}'
# Each is a list of chunks, and each chunk a list of pieces.
TWO_CALLS = {
    "same index": [[call(DOVER, id="a", index=0)], [call(CALAIS, id="b", index=0)]],
    "no index": [[call(DOVER, id="a")], [call(CALAIS, id="b")]],
    "one chunk": [[call(DOVER, id="a", index=0), call(CALAIS, id="b", index=0)]],
    "from 1": [[call(DOVER, id="a", index=1)], [call(CALAIS, id="b", index=2)]],
    "same id": [[call(DOVER, id="a", index=0)], [call(CALAIS, id="a", index=1)]],
    "no id": [[call(DOVER, index=0)], [call(CALAIS, index=1)]],
    "no id, same index": [[call(DOVER, id="", index=0)], [call(CALAIS, id="", index=0)]],
    "no id, no index": [[call(DOVER)], [call(CALAIS)]],
    "objects": [[call(json.loads(DOVER), id="a")], [call(json.loads(CALAIS), id="b")]],
    "in pieces": [[call("", id="a")], [more(DOVER)], [call("", id="b")], [more(CALAIS)]],
    "told apart by id": [
        [call("", id="a"), call("", id="b")],
        [more(DOVER, id="a")],
        [more(CALAIS, id="b")],
    ],
    "the name in every piece": [
        [call('{"port":', id="a", index=0)],
        [call('"Dover"}', index=0)],
        [call("", index=0)],
        [call(CALAIS, id="b", index=1)],
    ],
}


@pytest.mark.parametrize("shape", TWO_CALLS)
def test_two_tool_calls_stay_two(chat, engine, shape):
    engine.fail(deltas(*({"tool_calls": it} for it in TWO_CALLS[shape]), finish_reason=None))

    choice = chat(tools=TOOLS)

    calls = choice.message.tool_calls
    functions = [(it.type, it.function.name, it.function.arguments) for it in calls]
    assert functions == [("function", "tide", DOVER), ("function", "tide", CALAIS)]
    assert len({it.id for it in calls} - {""}) == 2
    assert choice.finish_reason == "tool_calls"


def test_a_calls_signature_reaches_the_client_and_goes_back(chat, engine):
    signature = {"google": {"thought_signature": "c2ln"}}
    engine.fail(deltas({"tool_calls": [call(DOVER, id="a", extra_content=signature)]}), times=1)

    (made,) = chat(tools=TOOLS).message.tool_calls
    said = {"role": "assistant", "tool_calls": [made.model_dump(exclude_none=True)]}
    chat(messages=[*HELLO, said, {"role": "tool", "tool_call_id": "a", "content": "High"}])

    assert made.extra_content == signature
    assert engine.last.body["messages"][1]["tool_calls"][0]["extra_content"] == signature


def test_chunks_that_lack_fields_or_have_empty_ones_are_served(chat, engine):
    odd = [
        {"choices": [], "prompt_filter_results": []},
        {"choices": None},
        {"choices": [{"delta": {"role": None, "content": "Hi", "tool_calls": None}}]},
        {"choices": [{"index": 7, "delta": {"content": " the"}, "finish_reason": ""}]},
        {"choices": [{"index": None, "delta": None}], "error": None, "usage": {}},
        {"choices": [{"delta": {"content": [{"type": "text", "text": "re"}]}}]},
        {"choices": [{"finish_reason": "MAX_TOKENS"}]},
    ]
    engine.fail(Raw(b"".join(map(sse, odd)) + DONE))

    choice = chat()

    assert (choice.message.content, choice.finish_reason) == ("Hi there", "length")


@pytest.mark.parametrize(
    "thought",
    [
        {"content": [{"type": "thinking", "thinking": "Hmm."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}]},
        {"content": [{"type": "reasoning", "text": "Hmm."}]},
        {"content": None, "thinking": "Hmm."},
        {"reasoning_details": [{"type": "reasoning.summary", "summary": "Hmm."}]},
        {"reasoning_content": "Hmm.", "reasoning_details": [{"text": "Hmm."}]},
    ],
)
def test_reasoning_is_found_wherever_it_stands(chat, engine, thought):
    engine.fail(deltas(thought, {"content": [{"type": "text", "text": "Hi"}]}))

    message = chat().message

    assert (message.reasoning_content, message.content) == ("Hmm.", "Hi")


class GathersACall(Fault):
    """Says a word, and is then silent until `is_due()`."""

    def __init__(self, is_due):
        self.is_due = is_due

    def strike(self, generation, flavour):
        generation.connection.send_chunk(chunk({"content": "Let me look."}))
        while not self.is_due():
            generation.pause(0.02)
        made = chunk({"tool_calls": [call(DOVER, id="a", index=0)]}, "tool_calls")
        generation.connection.send_chunk(made + DONE)
        generation.connection.end_stream()


def test_with_tools_an_engine_may_be_silent_for_longer(make_server, make_engine):
    patient, plain = make_engine(model="patient"), make_engine(model="plain")
    server = make_server(patient, plain, silence_timeout=0.3)
    wait_until(lambda: all(server.get(f"/{it}/api/v1/model").ok for it in ("patient", "plain")))
    cut = []
    patient.fail(GathersACall(lambda: cut))
    plain.fail(GathersACall(lambda: False))

    with begin(server, "chat-stream", model="patient", tools=TOOLS) as waiting:
        assert waiting.read() == "Let me look."
        cut.append(generate(server, "chat", model="plain"))  # it fell silent later
        result = waiting.finish()

    assert cut[0].status == 503
    assert (result.finish_reason, result.error) == ("tool_calls", None)
