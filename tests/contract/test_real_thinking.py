"""Real llama.cpp, Ollama and vLLM as one pool, each with a template that makes the model reason."""

import contextlib
import random
import socket
import threading

import pytest

from tests.support.dialects import PATHS, ask, start, user
from tests.support.ports import HOST
from tests.support.real_engines import START_SECONDS, RealEngine, require_llama, require_ollama
from tests.support.server import Server

pytestmark = [
    pytest.mark.more_engines,
    pytest.mark.xdist_group("real_vllm"),
    pytest.mark.timeout(START_SECONDS + 300),
]

SCHEMA = {
    "type": "object",
    "properties": {"port": {"enum": ["Oban", "Mallaig"]}},
    "required": ["port"],
}
SCHEMA["additionalProperties"] = False
FUNCTION = {"name": "timetable", "description": "Look up sailings.", "parameters": SCHEMA}
OFF = {
    "chat": {"reasoning_effort": "none"},
    "anthropic": {"thinking": {"type": "disabled"}},
    "responses": {"reasoning": {"effort": "none"}},
    "ollama": {"think": False},
}
FORCED = {
    "chat": {"tools": [{"type": "function", "function": FUNCTION}], "tool_choice": "required"},
    "anthropic": {
        "tools": [{"name": "timetable", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
    },
    "responses": {"tools": [{"type": "function", **FUNCTION}], "tool_choice": "required"},
}
STORY = "Tell a long story about a ferry."


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    require_llama()
    require_ollama()
    modes = ["llamacpp", "ollama"] + ["vllm"] * request.config.getoption("--real-vllm")
    folder = tmp_path_factory.mktemp("thinking")
    with contextlib.ExitStack() as stack:
        found = {mode: RealEngine(f"{mode}-thinking", folder) for mode in modes}
        for engine in found.values():
            stack.callback(engine.kill)
            engine.start()
        yield found


class Cutter:
    """Stands before engines, and breaks the next reply off after so many of its tokens."""

    def __init__(self):
        self.after = None
        self.asked = []

    def before(self, engine):
        listener = socket.create_server((HOST, 0))
        threading.Thread(target=self._accept, args=(listener, engine), daemon=True).start()
        return engine.entry(backend_url=f"http://{HOST}:{listener.getsockname()[1]}", serve_as="m")

    def _accept(self, listener, engine):
        while True:
            ends = listener.accept()[0], socket.create_connection((HOST, engine.port))
            left = [None]
            for work in (self._forward, self._answer):
                threading.Thread(target=work, args=(*ends, engine, left), daemon=True).start()

    def _forward(self, ours, theirs, engine, left):
        with contextlib.suppress(OSError), theirs:
            while data := ours.recv(1 << 16):
                if data.startswith((b"POST /v1/chat", b"POST /api/chat")):
                    self.asked.append(engine.flavour)
                    left[0], self.after = self.after, None
                theirs.sendall(data)
            theirs.shutdown(socket.SHUT_RDWR)

    def _answer(self, ours, theirs, engine, left):
        with contextlib.suppress(OSError), ours:
            while data := theirs.recv(1 << 16):
                if left[0] is not None:
                    left[0] -= data.count(b'"model"')
                    if left[0] < 0:
                        break
                ours.sendall(data)
            ours.shutdown(socket.SHUT_RDWR)


def shape(answer):
    message = answer.whole["choices"][0]["message"]
    fields = sorted(name for name, value in message.items() if value)
    return (
        answer.status,
        fields,
        answer.ending,
        [(name, "port" in given) for _, name, given in answer.calls],
    )


def test_the_same_requests_get_answers_of_the_same_shape(engines):
    call = {
        "id": "toolu_01",
        "type": "function",
        "function": {"name": "timetable", "arguments": ""},
    }
    history = [
        user("When?"),
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "toolu_01", "content": "At 9."},
        user(STORY),
    ]
    odd = {"a": {"type": "string", "pattern": "[a-z]+", "maxLength": 524288}, "b": True}
    odd_tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": odd}}}
    thinks, writes = ["reasoning", "reasoning_content", "role"], ["content", "role"]
    cases = [
        ({}, thinks),
        ({"reasoning_effort": "xhigh", "stop": [" "]}, thinks),
        ({"messages": history}, thinks),
        ({"tools": [odd_tool], "logprobs": True}, thinks),
        ({"reasoning": {"effort": "none"}}, writes),
        (
            {
                "messages": [user(STORY), *[{"role": "assistant", "content": "Once"}] * 2],
                "continue_final_message": True,
            },
            writes,
        ),
    ]
    entries = [engine.entry(serve_as=mode) for mode, engine in engines.items()]
    with Server(*entries) as server:
        server.start()
        for mode in engines:
            for way in ("chat", "chat-stream"):
                for fields, expected in cases:
                    fields = {"messages": STORY, "max_tokens": 4, "temperature": 0} | fields
                    answer = ask(server, way, model=mode, **fields)
                    assert (answer.error, shape(answer)) == (None, (200, expected, "length", [])), (
                        mode,
                        fields,
                    )
                forced = FORCED["chat"] | OFF["chat"] | {"parallel_tool_calls": False}
                answer = ask(
                    server,
                    way,
                    "Use timetable for Oban.",
                    model=mode,
                    max_tokens=90,
                    temperature=0,
                    **forced,
                )
                if answer.calls:  # llama.cpp lets so small a model ramble before a required call.
                    assert shape(answer)[3] == [("timetable", True)], mode
                else:
                    assert (mode, answer.ending) == ("llamacpp", "length")


def test_24_streams_are_whole_when_one_engine_breaks_off_and_another_goes_on(engines):
    cutter, dice, moves = Cutter(), random.Random(23), set()
    with Server(*map(cutter.before, engines.values())) as server:
        server.start()
        for number in range(24):
            dialect, stage = list(PATHS)[number % 4], ("reasoning", "text", "call")[number % 3]
            fields = {} if stage == "reasoning" else OFF[dialect]
            fields = fields | (FORCED.get(dialect, {}) if stage == "call" else {})
            cutter.after, cutter.asked = dice.randrange(2, 6), []

            answer = ask(server, f"{dialect}-stream", f"{number}. {STORY}", max_tokens=40, **fields)

            assert (answer.error, len(cutter.asked)) == (None, 2), (dialect, stage, cutter.asked)
            assert 0 < answer.usage[1] <= 40
            assert bool(answer.reasoning) == (stage == "reasoning"), (dialect, stage, cutter.asked)
            assert all(arguments["port"] for _, _, arguments in answer.calls)
            moves.add(tuple(cutter.asked))
    assert {first for first, _ in moves} == set(engines)


def test_streams_are_whole_when_a_real_engine_is_killed(engines):
    entries = [engine.entry(serve_as="m") for engine in engines.values()]
    with Server(*entries) as server:
        server.start()
        key = server.add_key()
        streams = [
            start(server, f"{dialect}-stream", f"{number}. {STORY}", max_tokens=48, key=key)
            for number, dialect in enumerate(list(PATHS) * 6)
        ]
        streams[0].read()

        engines["llamacpp"].kill()

        answers = [stream.finish() for stream in streams]
        assert [(answer.error, bool(answer.reasoning)) for answer in answers] == [(None, True)] * 24
        assert "llm_server_failovers_total" in server.get("/metrics").text
