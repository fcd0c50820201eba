"""Each bound on the sum of requests, set low."""

import contextlib
import json
import socket
import threading
import time
from itertools import pairwise

import pytest
from websockets.sync.client import connect

from tests.support.clients import begin, generate
from tests.support.engine import faults, words
from tests.support.sharing import shared_server
from tests.support.strain import KIB, MIB, Memory, Wire, send_unfinished, story
from tests.support.waiting import background, in_parallel, wait_until

pytestmark = [pytest.mark.xdist_group("bounds"), pytest.mark.timeout(60)]

IP = "10.0.2.1"
LARGE = 600 * KIB  # an address has room for one, and the process for five

engine, server = shared_server(
    concurrent_gens=2,
    max_request_bytes=6 * MIB,
    max_address_bytes=MIB,
    max_process_bytes=4 * MIB,
    max_connections_per_ip=4,
    refusals_per_minute=40,
    trusted_proxies=["127.0.0.1"],
)


@pytest.fixture
def wire(server, cleanup):
    return lambda *source: cleanup.enter_context(Wire(server, *source))


@pytest.fixture
def websocket(server, cleanup):
    def open_one(ip=IP, compression=None):
        options = {"additional_headers": {"X-Forwarded-For": ip}, "compression": compression}
        url = server.ws_url + "/v1/stream"
        return cleanup.enter_context(connect(url, proxy=None, close_timeout=0.1, **options))

    return open_one


@pytest.fixture(autouse=True)
def _nothing_stays_in_the_ledger(server):
    """A request larger than both bounds is let in only if nothing else is held."""
    Memory(server)
    yield

    def is_let_in():
        with Wire(server) as probe:
            return probe.post(story(20) + b" " * 5 * MIB, ip=IP).answer().status == 200

    wait_until(is_let_in)


@pytest.fixture
def cleanup(_nothing_stays_in_the_ledger, cleanup):
    """So that a test's connections are closed before the ledger is looked at."""
    return cleanup


@pytest.fixture
def occupy(server, engine, cleanup):
    """Start a request that holds that many bytes until the test ends."""

    def start(size, ip):
        gate = engine.hold(times=1)
        cleanup.enter_context(begin(server, "chat", json_schema={"title": "a" * size}, ip=ip))
        gate.wait()

    return start


def unfinished(way, ip, wire, websocket, size=LARGE):
    """Returns a function that reads its refusal."""
    if way == "websocket":
        send_unfinished(opened := websocket(ip), size)
        return lambda: opened.recv(10)
    upload = wire().announce(None if way == "chunked" else size + 1, ip=ip)
    (upload.send_chunk if way == "chunked" else upload.send)(b" " * size)

    def refusal():
        answer = upload.answer()
        assert answer.headers["Retry-After"] == "5"
        return f"{answer.status} {answer.text}"

    return refusal


def refusal_of(server, size, ip):
    response = server.post("/api/v1/generate", data=story(20) + b" " * size, ip=ip)
    return None if response.ok else response.status_code


@pytest.mark.parametrize("way", ["whole", "chunked", "websocket"])
def test_an_address_may_hold_only_so_many_bytes(server, occupy, wire, websocket, way):
    occupy(LARGE, IP)
    assert not refusal_of(server, LARGE, "10.0.2.2")

    refusal = unfinished(way, IP, wire, websocket)()

    assert "429" in refusal
    assert "bytes of requests" in refusal


def test_an_addresss_requests_wait_for_each_other_while_they_move(server):
    assert in_parallel(lambda _: refusal_of(server, LARGE, IP), range(3)) == [None] * 3


def test_an_upload_that_keeps_arriving_is_waited_for(server, wire):
    content = story(20).ljust(LARGE)
    ends = [8 * KIB << doubling for doubling in range(7)]
    slow = wire().announce(LARGE, ip=IP).send(content[: ends[0]])
    assert generate(server, ip=IP).text == words(5)  # by now it has been announced

    behind = background(refusal_of, server, LARGE, IP)
    for start, end in pairwise([*ends, LARGE]):
        time.sleep(0.25)  # the link's pace: in all, longer than a standstill may last
        slow.send(content[start:end])

    assert (slow.answer().status, behind.result(20)) == (200, None)


def test_a_request_that_a_slow_tokenizer_holds_up_is_waited_for(server, engine, monkeypatch):
    usual, is_asked = engine.routes["POST", "/tokenize"], threading.Event()

    def slow_at_first(*call):
        if not is_asked.is_set():
            is_asked.set()
            time.sleep(1.5)  # longer than a standstill may last
        return usual(*call)

    monkeypatch.setitem(engine.routes, ("POST", "/tokenize"), slow_at_first)
    first = background(server.post, "/api/v1/generate", data=story(LARGE), ip=IP)
    assert is_asked.wait(10)

    assert refusal_of(server, LARGE, IP) is None
    assert first.result(20).ok


@pytest.mark.parametrize("way", ["whole", "chunked", "websocket"])
def test_a_full_process_refuses_large_requests_and_serves_small_ones(
    server, occupy, wire, websocket, way
):
    occupy(3 * MIB + 256 * KIB, "10.0.2.3")

    assert "503" in unfinished(way, IP, wire, websocket)()
    assert generate(server).text == words(5)


def test_announcements_alone_do_not_fill_the_process(server, wire):
    for number in range(80):
        wire().announce(LARGE, ip=f"10.0.0.{number}")

    assert not refusal_of(server, LARGE, IP)


def test_a_request_counts_for_the_memory_that_it_takes_once_parsed(server, engine):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"a": [[]] * 40_000}}}]
    gate = engine.hold()
    with begin(server, "chat", tools=tools, ip=IP):  # 160 KB of text, and 2.6 MB of lists
        gate.wait()

        assert generate(server, "chat", tools=tools, ip="10.0.2.2").status == 503
    gate.release()


def test_compressed_frames_are_dropped_as_soon_as_they_are_refused(server, occupy, websocket):
    occupy(LARGE, "10.0.2.3")
    sockets = [websocket(f"10.0.0.{number}", "deflate") for number in range(40)]
    memory, content = Memory(server), " " * 5 * MIB

    for it in sockets:
        it.send(content)

    assert all("Error" in it.recv(10) for it in sockets)
    assert memory.growth < 60 * MIB


def test_nothing_stays_in_the_ledger_however_a_request_ends(server, engine, wire, websocket):
    post, content = lambda body, *path: wire().post(body, *path, ip=IP).answer(), story(LARGE)
    assert post(content).status == 200
    assert post(content, "/api/extra/generate/stream").status == 200
    assert post(content, "/api/extra/tokencount").status == 200
    assert post(content, "/v1/completions").status == 400  # too long
    assert post(content[:-1]).status == 400
    assert post(content, "/api/extra/abort").status == 200
    assert post(content, "/nowhere").status == 404
    too_large = wire().announce(None, ip=IP).send_chunk(b" " * 7 * MIB)
    assert too_large.answer().status == 413
    badly_chunked = wire().announce(None, ip=IP).send_chunk(content).send(b"zz\r\n")
    assert badly_chunked.answer().status == 400
    wire().announce(LARGE, ip=IP).send(content[:-1000]).socket.shutdown(socket.SHUT_RDWR)

    (idle := websocket()).send(content.decode())
    while "stream_end" not in idle.recv(10):
        pass

    gate = engine.hold(after=1)
    with contextlib.ExitStack() as leaving:  # while running, and while waiting
        for api in ("websocket", "kobold", "kobold-sse"):
            leaving.enter_context(begin(server, api, "word " * 55_000, ip=IP))
        gate.wait()
        wait_until(lambda: server.stats()["queue"]["queued"])
    gate.release()
    server.wait_idle()
    engine.fail(faults.Die(after=1), times=1)
    generate(server, "chat-stream", ip=IP)


def test_an_address_with_too_many_connections_loses_an_idle_one(wire):
    oldest, *others = [wire("127.0.0.2") for _ in range(4)]

    def is_served():
        with wire("127.0.0.2") as another:
            return another.post(story(20)).answer().status == 200

    wait_until(is_served, interval=0.1)  # a new connection is left half a second to speak
    assert oldest.has_news
    assert not others[-1].has_news


def test_an_address_whose_connections_are_all_busy_is_refused_another(server, engine, wire):
    gate, key = engine.hold(), server.add_key(simultaneous=20)
    busy = [wire("127.0.0.3").post(story(20), key=key) for _ in range(4)]
    busy += [wire().post(story(20), key=key) for _ in range(8)]  # a trusted proxy has no bound
    server.wait_queue(queued=10)

    answer = wire("127.0.0.3").post(story(20), key=key).answer()

    assert (answer.status, answer.headers["Retry-After"]) == (429, "5")
    assert "connections" in json.loads(answer.text)["error"]["message"]
    gate.release()
    assert {it.answer().status for it in busy} == {200}


@pytest.mark.parametrize(
    ("ip", "method", "path"),
    [
        ("10.51.100.1", "GET", "/api/usage"),
        ("10.51.100.2", "POST", "/v1/chat/completions"),
    ],
)
def test_many_refusals_become_429s_but_never_refuse_a_good_request(server, ip, method, path):
    def refuse(ip):
        return server.request(method, path, json={}, key="wrong-key", ip=ip)

    answers = [refuse(ip) for _ in range(81)]  # a minute may end among them

    assert answers[0].status_code in (400, 401)
    limited = next(it for it in answers if it.status_code == 429)
    assert 1 <= int(limited.headers["Retry-After"]) <= 60
    assert answers[0].json()["error"]["message"] in limited.json()["error"]["message"]
    assert refuse(ip + "0").status_code == answers[0].status_code
    assert generate(server, ip=ip).text == words(5)
