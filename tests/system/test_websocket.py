"""oobabooga's websocket, as SillyTavern 1.10 needs it."""

import json
import socket

import pytest
from websockets.client import ClientProtocol
from websockets.exceptions import ConnectionClosedOK
from websockets.frames import Frame
from websockets.sync.client import connect
from websockets.uri import parse_uri

from tests.support.clients import begin, generate, row_of
from tests.support.engine import faults, words
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("websocket")
engine, server = shared_server(simultaneous_requests_per_ip=1)

HELLO = {"prompt": "Hello", "max_new_tokens": 3}


def open_socket(server):
    return connect(f"{server.ws_url}/api/v1/stream", proxy=None)


def exchange(websocket, request):
    """Send a request and return its text, checking the form of every frame."""
    websocket.send(json.dumps(request) if isinstance(request, dict) else request)
    frames = []
    while not frames or frames[-1]["event"] != "stream_end":
        frame = websocket.recv(30)
        assert isinstance(frame, str)
        frames.append(json.loads(frame))
    assert [frame["message_num"] for frame in frames] == list(range(len(frames)))
    assert {frame["event"] for frame in frames[:-1]} <= {"text_stream"}
    return "".join(frame["text"] for frame in frames[:-1])


def test_one_compressed_socket_serves_request_after_request(server):
    with open_socket(server) as websocket:
        assert "permessage-deflate" in websocket.response.headers["Sec-WebSocket-Extensions"]
        assert exchange(websocket, HELLO) == words(3)
        assert exchange(websocket, HELLO | {"max_new_tokens": 500}) == words(500)
        assert exchange(websocket, json.dumps(HELLO).encode()) == words(3)


@pytest.mark.parametrize(
    ("request_", "reason"),
    [
        ("{not json", "not valid JSON"),
        ("", "not valid JSON"),
        ("[]", "must be a JSON object"),
        ({}, "prompt is required"),
        ({"prompt": ""}, "prompt is empty"),
        (HELLO | {"temperature": "warm"}, "temperature should be a number"),
        (HELLO | {"model": "nonesuch"}, "This server has: test-model"),
    ],
)
def test_a_bad_request_is_explained_and_the_socket_stays_open(server, request_, reason):
    with open_socket(server) as websocket:
        assert reason in exchange(websocket, request_)
        assert exchange(websocket, HELLO) == words(3)


def test_a_limit_is_explained_and_the_socket_stays_open(server, engine):
    gate = engine.hold()
    other = begin(server)
    gate.wait()
    with open_socket(server) as websocket:
        assert exchange(websocket, HELLO).startswith("[Error 429: ")
        gate.release()
        other.finish()
        assert exchange(websocket, HELLO) == words(3)


def test_a_reply_that_breaks_off_says_so_and_ends(server, engine):
    engine.fail(faults.Die(after=2), times=1)

    result = generate(server, "websocket")

    assert result.text.startswith(words(2) + "\n\n[Error 503: The reply was cut off")
    assert (result.complete, row_of(server, result)["outcome"]) == (True, "failed")


def test_a_plain_get_is_told_what_this_is(server):
    response = server.get("/api/v1/stream")

    assert (response.status_code, response.text) == (400, "This is a websocket endpoint.")


def test_a_key_may_come_in_the_frame_and_holds_for_that_request_only(make_server, engine):
    server = make_server(engine, auth_required=True)
    key = server.add_key()

    with open_socket(server) as websocket:
        assert exchange(websocket, HELLO).startswith("[Error 401: ")
        assert exchange(websocket, HELLO | {"X-API-KEY": key}) == words(3)
        assert exchange(websocket, HELLO).startswith("[Error 401: ")
    assert generate(server, "websocket", prefix=f"/key/{key}/api").text == words(5)
    assert generate(server, "websocket", path=f"/api/v1/stream?key={key}").text == words(5)
    assert key not in str(server.rows(5))


def test_an_idle_socket_is_closed_but_a_waiting_one_is_not(make_server, engine):
    server = make_server(engine, websocket_idle_timeout=1)
    gate = engine.hold()
    with begin(server, "websocket") as call:
        assert [call.read_comment(), call.read_comment()] == ["", ""]  # a second apart
        gate.release()
        assert call.read(99) == words(5)

        with pytest.raises(ConnectionClosedOK):
            call.websocket.recv(10)


@pytest.mark.parametrize("closer", ["client", "server"])
def test_nothing_follows_the_close_frame_on_the_wire(make_server, engine, closer):
    """Any HTTP text there kills SillyTavern 1.10's process."""
    server = make_server(engine, websocket_idle_timeout=2 if closer == "server" else 60)
    protocol = ClientProtocol(parse_uri(f"{server.ws_url}/api/v1/stream"))
    protocol.send_request(protocol.connect())
    received = b""

    with socket.create_connection(("127.0.0.1", server.port), 30) as raw:
        raw.sendall(b"".join(protocol.data_to_send()))
        while data := raw.recv(65536):
            received += data
            protocol.receive_data(data)
            for event in protocol.events_received():
                if not isinstance(event, Frame):
                    protocol.send_text(json.dumps(HELLO).encode())
                elif b"stream_end" in event.data and closer == "client":
                    protocol.send_close(1000)
            if answer := b"".join(protocol.data_to_send()):
                raw.sendall(answer)

    after_the_end = received.partition(b'"stream_end"')[2].partition(b"}")[2]
    assert after_the_end == b"\x88\x02" + (1000).to_bytes(2)
    assert received.count(b"HTTP/1.1") == 1
