"""Sloppy requests work; bad ones are refused with their cause; limits hold."""

import base64
import contextlib
import json
import re
import resource
import socket
from pathlib import Path

import psutil
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.support.clients import generate, wait_until
from tests.support.engine import Engine, words
from tests.support.sharing import serving

pytestmark = pytest.mark.xdist_group("bad input")

ROUTES = (
    "/api/v1/generate",
    "/api/extra/generate/stream",
    "/v1/completions",
    "/v1/chat/completions",
)
CLEAN = {
    "prompt": "Héllo 🦙",
    "messages": [{"role": "user", "content": "Héllo 🦙"}],
    "max_tokens": 2,
    "temperature": 0.7,
    "stop": ["x"],
}
ADDRESS_SPACE_CAP = 3 << 29  # much is reserved and never touched: thread stacks, parser buffers
PEAK_MEMORY_CAP = 1 << 29


@pytest.fixture(scope="module")
def engine():
    with Engine(context=200_000) as running:
        yield running


@pytest.fixture(scope="module")
def server(engine):
    """With the default limits, and a worker that dies if they let it take too much memory."""
    with serving(engine) as server:
        (worker,) = server.worker_pids()
        resource.prlimit(worker, resource.RLIMIT_AS, (ADDRESS_SPACE_CAP, ADDRESS_SPACE_CAP))
        yield server
        assert server.worker_pids() == [worker]
        peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{worker}/status").read_text())
        assert int(peak[1]) << 10 < PEAK_MEMORY_CAP
        server.wait_idle()


def encoded(encoding="utf-8", **changes):
    return json.dumps(CLEAN | changes, ensure_ascii=False).encode(encoding)


def with_raw(field, value):
    return encoded()[:-1] + b', "%b": %b}' % (field.encode(), value)


ODDITIES = {
    "form content type": {"headers": {"Content-Type": "application/x-www-form-urlencoded"}},
    "plain text content type": {"headers": {"Content-Type": "text/plain; charset=latin-1"}},
    "BOM": {"data": encoded("utf-8-sig")},
    "UTF-16": {"data": encoded("utf-16")},
    "UTF-16 with no BOM": {"data": encoded("utf-16-be")},
    "chunked": {"chunked": True},
    "numbers as text": {"data": encoded(max_tokens="2", temperature="0.7")},
    "whole number as float": {"data": encoded(max_tokens=2.0)},
    "nulls": {"data": encoded(top_p=None, model=None, stream=None, memory=None, n=None)},
    "one stop string": {"data": encoded(stop="x")},
    "trailing slash": {"suffix": "/"},
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_oddity_gives_the_same_result_as_a_clean_request(server, engine, oddity):
    for route in ROUTES:
        server.post(route, CLEAN)
        clean = engine.last
        options = {"data": encoded()} | ODDITIES[oddity]
        if options.pop("chunked", False):
            options["data"] = (bytes([byte]) for byte in encoded())

        response = server.post(route + options.pop("suffix", ""), **options)

        assert response.status_code == 200
        assert engine.last is not clean
        assert engine.last.body == clean.body


def test_a_key_may_be_sent_sloppily(server):
    key = server.add_key()

    for value in (f"bearer {key}", f"BEARER   {key}  ", key):
        assert server.get("/api/usage", headers={"Authorization": value}).status_code == 200


def test_half_an_emoji_becomes_a_replacement_character(server, engine):
    assert generate(server, prompt="cut \ud83e").text == words(5)
    assert engine.last.prompt == "cut \ufffd"


def test_values_at_the_edge_of_what_can_be_stored_are_served_and_logged(server):
    edges = {"seed": 2**64, "top_k": -1e19, "dry_sequence_breakers": '["\\ud83d"]'}

    for name, value in edges.items():
        assert server.row_of(generate(server, timeout=10, **{name: value}))["outcome"] == "served"


BAD = {
    "empty": (b"", "empty"),
    "broken": (b'{"prompt": "x', "not valid JSON"),
    "binary": (b"\xff\xfe\xfd", "not valid JSON"),
    "not an object": (b"[1]", "JSON object"),
    "wrong type": (encoded(temperature="hot"), "temperature"),
    "flag for a number": (encoded(top_k=True), "top_k"),
    "wrong stop": (encoded(stop=[{}]), "stop"),
    "NaN": (with_raw("top_p", b"NaN"), "NaN"),
    "NaN as text": (encoded(top_p="nan"), "top_p"),
    "infinite": (with_raw("top_p", b"1e999"), "too large"),
    "huge": (encoded(max_tokens=10**30), "max_tokens"),
    "endless digits": (with_raw("seed", b"9" * 1_000_000), "too large"),
    "nested": (with_raw("x", b"[" * 65 + b"]" * 65), "nested too deeply"),
    "deeply nested": (with_raw("x", b"[" * 100_000 + b"]" * 100_000), "nested too deeply"),
    "countless values": (with_raw("x", b"[" + b"[]," * 10_000_000 + b"0]"), "too many values"),
    "countless wrong values": (encoded(stop=[1] * 400_000), "stop"),
    "countless biases": (encoded(logit_bias=dict.fromkeys(range(200_000), "x")), "logit_bias"),
    "countless bans": (
        with_raw("custom_token_bans", b'"%b"' % (b"1\\u002c" * 10**6)),
        "5000 items",
    ),
    "endless model name": (encoded(model="m" * 100_000), "model"),
    "too many stops": (encoded(stop=[str(n) for n in range(513)]), "limit is 512"),
    "too long a stop": (encoded(stop=["x" * 1025]), "limit is 1024"),
}


@pytest.mark.parametrize("kind", BAD)
def test_bad_input_is_refused_with_its_cause(server, engine, kind):
    body, cause = BAD[kind]
    generations = len(engine.generations)

    for route in ROUTES:
        response = server.post(route, data=body, timeout=10)
        assert response.status_code == 400
        shown = (
            response.json()["detail"]["msg"]
            if "api" in route
            else response.json()["error"]["message"]
        )
        assert cause in shown
    with connect(server.ws_url + "/api/v1/stream", proxy=None) as websocket:
        websocket.send(body)
        assert cause in json.loads(websocket.recv(10))["text"]
        assert json.loads(websocket.recv(10))["event"] == "stream_end"

    assert len(engine.generations) == generations


def test_a_long_chat_with_images_is_within_the_limits(server):
    image = "data:image/png;base64," + base64.b64encode(bytes(3 << 20)).decode()
    messages = [{"role": "user", "content": "one, two, " * 16}] * 2000  # 128,000 tokens
    messages += [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": image}}]}
    ] * 5
    stops = [f"\nName {number}:" for number in range(300)]

    assert generate(server, "chat", messages=messages, stop=stops).text == words(5)


def test_too_many_messages_are_refused(server):
    result = generate(server, "chat", messages=[{"role": "user", "content": "x"}] * 10_001)

    assert (result.status, "limit is 10000" in result.error) == (400, True)


def test_the_largest_prompt_is_trimmed_or_refused_without_exhausting_memory(server):
    prompt = "🦙" + "word " * 6_600_000

    assert (
        generate(server, "completions", prompt).body["error"]["code"] == "context_length_exceeded"
    )
    assert generate(server, "kobold", prompt, max_context_length=2048).text == words(5)


def exchange(server, *parts):
    """Send raw bytes and return all that comes back until the server closes."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=10) as client:
        for part in parts:
            client.sendall(part)
        return b"".join(iter(lambda: client.recv(65536), b""))


def head(*headers, route="/v1/completions"):
    return "\r\n".join([f"POST {route} HTTP/1.1", "Host: x", *headers, "", ""]).encode()


@pytest.mark.parametrize("route", ["/v1/completions", "/api/v1/generate", "/tokenize"])
def test_too_large_a_body_is_refused_before_it_has_all_arrived(server, route):
    mebibyte = b"100000\r\n" + bytes(1 << 20) + b"\r\n"

    announced = exchange(server, head("Content-Length: 99999999999", route=route))
    chunked = exchange(server, head("Transfer-Encoding: chunked", route=route), *[mebibyte] * 34)

    for answer in (announced, chunked):
        assert answer.startswith(b"HTTP/1.1 413")
        assert b"33554432 bytes" in answer


def test_a_badly_chunked_body_is_refused(server):
    answer = exchange(server, head("Transfer-Encoding: chunked"), b"zz\r\n{}\r\n")

    assert answer.startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize("compression", [None, "deflate"])
def test_too_large_a_frame_is_refused_while_it_is_read(server, compression):
    def endless():
        for _ in range(200):
            yield "x" * (1 << 20)

    with connect(server.ws_url + "/v1/stream", proxy=None, compression=compression) as websocket:
        with contextlib.suppress(ConnectionClosed):
            websocket.send(endless())
        frames = [json.loads(websocket.recv(10)) for _ in range(2)]

    assert "Error 413" in frames[0]["text"]
    assert frames[1]["event"] == "stream_end"


def test_2000_stalled_connections_starve_nobody(server):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    beginnings = (b"", b"POST /v1/gen", head("Content-Length: 100") + b"{")
    worker = psutil.Process(*server.worker_pids())

    with contextlib.ExitStack() as stack:

        def stall(beginning):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            client.sendall(beginning)

        for number in range(2000):
            stall(beginnings[number % 3])
        wait_until(lambda: worker.num_fds() > 2000)
        # On top, not among them: the address has room for three, and the rest are soon closed.
        for _ in range(600):
            stall(head("Content-Length: 30000000") + b"{")

        assert generate(server, timeout=10).text == words(5)
        assert generate(server, "websocket", timeout=10).text == words(5)
        assert worker.num_fds() > 2000


def test_slow_and_idle_clients_are_let_go(make_server, engine):
    server = make_server(engine, request_timeout=0.5, websocket_idle_timeout=0.5)

    assert exchange(server, b"POST /v1/gen") == b""
    assert exchange(server, head("Content-Length: 100"), b"{").startswith(b"HTTP/1.1 408")
    with connect(server.ws_url + "/v1/stream", proxy=None) as websocket:
        with pytest.raises(ConnectionClosed):
            websocket.recv(10)
        assert websocket.close_code == 1000


def test_token_counts_that_reach_the_engine_have_a_rate(make_server, engine):
    server = make_server(engine, token_counts_per_minute=3, max_token_count_length=100)

    def count(text, ip="10.0.2.1"):
        return server.post("/api/extra/tokencount", {"prompt": text}, ip=ip)

    assert [count(f"text {n}").status_code for n in range(5)] == [200, 200, 200, 429, 429]
    assert 1 <= int(count("more").headers["Retry-After"]) <= 60
    assert count("text 0").status_code == count("new", "10.0.2.2").status_code == 200
    assert count("x" * 101, "10.0.2.2").status_code == 400
    assert generate(server, ip="10.0.2.1").status == 200
