"""A bug of ours gives a traceback and a 500, frees the slot, and is not blamed on the engine."""

import sys

import pytest

from tests.support.clients import generate, row_of
from tests.support.engine import Engine, words
from tests.support.server import Server

pytestmark = pytest.mark.xdist_group("own-mistakes")

# Each of these functions raises if the reply holds the name of its place.
SERVE_WITH_BUGS = """
import runpy
from llm_server.runtime.application import Application

def spoil(owner, name, is_due):
    sound = getattr(owner, name)
    def spoilt(*arguments, **options):
        if is_due(*arguments):
            raise KeyError(f"a bug in {name}")
        return sound(*arguments, **options)
    setattr(owner, name, spoilt)

def load(app, load=Application.load):
    from llm_server.text.reply import Reply
    from llm_server.workers import attempt, mailbox
    spoil(Reply, "add", lambda reply, delta: "add" in delta.text)
    spoil(Reply, "finish", lambda reply: "finish" in reply.text)
    spoil(attempt.Attempt, "stats", lambda attempt, usage: "stats" in attempt._reply.text)
    spoil(mailbox.Mailbox, "_pop", lambda box: "_pop" in repr(box._events))
    return load(app)

Application.load = load
runpy.run_module("llm_server", run_name="__main__")
"""


@pytest.fixture(scope="module")
def engine():
    with Engine(delay=0.02) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with Server(engine, concurrent_gens=1) as server:
        server.allow_tracebacks = True
        yield server.start(command=[sys.executable, "-c", SERVE_WITH_BUGS, "serve"])


def assert_no_harm_is_left(server, engine, place, logged_before):
    server.wait_idle()
    assert f"KeyError: 'a bug in {place}'" in server.log()[logged_before:]
    assert server.get("/health").ok
    assert generate(server).text == words(5)


@pytest.mark.parametrize("place", ["add", "finish", "stats"])
def test_a_blocking_request_gets_a_500(server, engine, place):
    logged = len(server.log())
    engine.reset()
    engine.reply("One", place, "three", times=1)

    result = generate(server, "chat")

    assert result.status == row_of(server, result)["status"] == 500
    assert len(engine.generations) == 1
    assert_no_harm_is_left(server, engine, place, logged)


@pytest.mark.parametrize("api", ["chat-stream", "websocket"])
@pytest.mark.parametrize("place", ["add", "finish", "_pop"])
def test_a_stream_ends_with_an_error(server, engine, api, place):
    logged = len(server.log())
    engine.reply("One", "two", place, "four", "five", times=1)

    result = generate(server, api)

    assert result.text.startswith("One")
    assert "backend" not in result.shown
    assert "The server made a mistake" in result.shown
    assert_no_harm_is_left(server, engine, place, logged)
