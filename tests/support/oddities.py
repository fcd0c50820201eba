"""Answers that the stand-ins would never give, and one server before an engine of each kind."""

import contextlib
from dataclasses import dataclass

import pytest

from tests.support.engine import Engine
from tests.support.engine.faults import Fault, Silence
from tests.support.engine.flavours.compatible import DONE, is_chat, sse
from tests.support.sharing import serving
from tests.support.waiting import wait_until


def chunk(delta, finish_reason=None):
    return sse({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def text_event(generation, text, finish_reason=None):
    """In the shape of the route that was asked."""
    content = {"delta": {"content": text}} if is_chat(generation.request) else {"text": text}
    return {"choices": [{"index": 0, "finish_reason": finish_reason} | content]}


@dataclass
class Raw(Fault):
    """Answer with `body`, or `body(generation)`, a few bytes at a time."""

    body: object
    headers: dict | None = None
    before: bytes = b""  # the status line
    stays_open: bool = False

    def strike(self, generation, flavour):
        connection = generation.connection
        body = self.body(generation) if callable(self.body) else self.body
        headers = {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}
        pieces = [body[at : at + 50] for at in range(0, len(body), 50)]
        chunks = [b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces]
        head = self.before + connection.head(200, headers | (self.headers or {}))
        connection.write(head + b"".join(chunks) + (b"" if self.stays_open else b"0\r\n\r\n"))
        if self.stays_open:
            Silence().strike(generation, flavour)


def deltas(*changes, finish_reason="stop"):
    return Raw(b"".join([*map(chunk, changes), chunk({}, finish_reason), DONE]))


def shared_fleet(options, **config):
    """Returns the fixtures `engines` and `server`. `options` holds the arguments of each `Engine`
    under the name of the model that it is to serve. Each test finds them with no script."""
    running = []

    @pytest.fixture
    def engines(request):
        if not running:
            stack = contextlib.ExitStack()
            request.node.getparent(pytest.Module).addfinalizer(stack.close)
            stack.callback(running.clear)
            started = {name: stack.enter_context(Engine(**its)) for name, its in options.items()}
            entries = [engine.entry(serve_as=name) for name, engine in started.items()]
            running.extend([started, stack.enter_context(serving(*entries, **config))])
            _wait_for_models(running[1], started.keys())
        for engine in running[0].values():
            engine.reset()
        return running[0]

    @pytest.fixture
    def server(engines):
        return running[1]

    return engines, server


def _wait_for_models(server, names):
    wait_until(lambda: all(server.get(f"/{name}/api/v1/model").ok for name in names))
