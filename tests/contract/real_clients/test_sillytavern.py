"""The real SillyTavern in a browser, with the URLs that docs/clients.md gives."""

import contextlib

import pytest

from tests.contract.real_clients.tavern import open_tavern
from tests.support.clients import begin, wait_until
from tests.support.engine import Engine
from tests.support.sharing import serving

pytestmark = [
    pytest.mark.real_clients,
    pytest.mark.xdist_group("real_clients"),
    pytest.mark.timeout(900),  # with an install
]

STREAMING = [
    ("1.10.0", "ooba-ws", "/api"),
    ("1.19.0", "kobold", "/api"),
    ("1.19.0", "koboldcpp", ""),
    ("1.19.0", "vllm", "/openai"),
    ("1.19.0", "chat", "/openai/v1"),
    ("1.19.0", "claude", "/v1"),
    ("1.19.0", "ollama", ""),
]
BLOCKING = [it for it in STREAMING if it[1] in ("kobold", "koboldcpp", "chat", "claude", "ollama")]
REFUSAL = "Too many requests at once"


def each_of(setups):
    ids = [f"{version}-{mode}" for version, mode, _ in setups]
    return pytest.mark.parametrize(("version", "mode", "path"), setups, ids=ids)


@pytest.fixture(scope="module")
def engine():
    with Engine() as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with serving(engine, simultaneous_requests_per_ip=1, silence_timeout=300) as server:
        yield server


@pytest.fixture(scope="module")
def taverns(server):
    """Opens a version, and keeps it until another is asked for: a start takes many seconds."""
    current = {}
    with contextlib.ExitStack() as stack:

        def get(version):
            if version not in current:
                current.clear()
                stack.close()
                current[version] = stack.enter_context(open_tavern(version, server))
            return current[version]

        yield get


@pytest.fixture
def connect(taverns, server, engine, version, mode, path):
    engine.reset()
    engine.reply("The", " ferry", " leaves", " at", " noon", ".")
    engine.pace(0.5)  # the page skips tokens that come close together until the next arrives

    def connect(**options):
        tavern = taverns(version)
        key = "none" if mode == "claude" else ""  # it sends nothing without a proxy password
        state = tavern.do("connect", server=server.url + path, mode=mode, key=key, **options)
        assert state["connected"], state
        return tavern

    yield connect
    server.wait_idle()


def see_a_refusal(tavern, server, engine, shown=REFUSAL):
    gate = engine.hold()
    with begin(server):  # takes this address's only place
        gate.wait()
        tavern.do("say", message="Hello?")
        return tavern.wait_for(shown, busy=False)


@pytest.mark.parametrize("mode", ["ooba", "kobold-sse"])
def test_the_modes_that_show_no_error_show_errors_as_text(taverns, make_server, engine, mode):
    server = make_server(engine, errors_as_text=True, auth_required=True)
    tavern = taverns("1.10.0")
    assert tavern.do("connect", server=server.url + "/api", mode=mode)["connected"]

    tavern.do("say", message="Hello?")

    assert "Error 401" in tavern.wait_for("An API key is required", busy=False)["reply"]


@each_of(STREAMING)
def test_a_reply_streams_in_the_next_is_stopped_and_a_refusal_is_readable(connect, server, engine):
    tavern = connect()

    gate = engine.hold(after=3, times=1)
    tavern.do("say", message="When does the ferry leave?")
    assert "noon" not in tavern.wait_for("The", busy=True)["reply"]
    gate.release()
    whole = tavern.wait_for("noon", busy=False)
    assert (whole["reply"], whole["errors"]) == ("The ferry leaves at noon.", [])

    engine.hold(after=3, times=1)
    tavern.do("say", message="Say that again?")
    tavern.wait_for("The", busy=True)
    tavern.do("stop")
    wait_until(lambda: engine.cancelled)
    stopped = tavern.wait_for("The", busy=False)
    assert ("noon" in stopped["reply"], stopped["errors"]) == (False, [])
    server.wait_idle()

    refused = see_a_refusal(tavern, server, engine)
    assert "{" not in refused["reply"] + "".join(refused["errors"])


@each_of(BLOCKING)
def test_without_streaming_a_reply_arrives_and_a_refusal_shows(connect, server, engine, mode):
    tavern = connect(blocking=True)

    tavern.do("say", message="When does the ferry leave?")

    assert tavern.wait_for("noon", busy=False)["reply"] == "The ferry leaves at noon."
    shown = "Internal Server Error" if mode == "claude" else REFUSAL  # it drops the reason
    assert see_a_refusal(tavern, server, engine, shown)["errors"]
