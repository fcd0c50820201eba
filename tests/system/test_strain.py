"""Floods and large requests, against the default bounds. benchmarks/strain.py has the timings."""

import contextlib
import json
import resource

import pytest
from websockets.sync.client import connect

from tests.support import forking
from tests.support.clients import begin, generate
from tests.support.engine import words
from tests.support.sharing import shared_server
from tests.support.strain import KIB, MIB, Memory, Wire, send_unfinished, story
from tests.support.waiting import in_parallel, wait_until

pytestmark = [pytest.mark.xdist_group("strain"), pytest.mark.timeout(60)]

BLOCKED = "10.0.113.9"
CHAT = "/v1/chat/completions"
# Where each dialect's clients look for the reason.
REASONS = {
    "/api/v1/generate": lambda body: body["detail"]["msg"],
    "/api/extra/generate/stream": lambda body: body["detail"]["msg"],
    CHAT: lambda body: body["error"]["message"],
    "/v1/completions": lambda body: body["error"]["message"],
    "/v1/embeddings": lambda body: body["error"]["message"],
    "/v1/responses": lambda body: body["error"]["message"],
    "/v1/messages": lambda body: body["type"] == "error" and body["error"]["message"],
    "/api/chat": lambda body: "" + body["error"],
}

engine, server = shared_server(
    {"context": 16384}, fresh_rows=True, auth_required=True, blocked_addresses=[BLOCKED]
)


@pytest.fixture
def key(server):
    if not hasattr(server, "member"):
        server.member = server.add_key(simultaneous=100)
    return server.member


@pytest.fixture
def memory(server):
    return Memory(server)


@pytest.fixture
def wire(server, cleanup):
    return lambda: cleanup.enter_context(Wire(server))


def many_parts():
    parts = [{"type": "text", "text": "a"}] * 160_000
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 2}
    return json.dumps(body, separators=(",", ":")).encode()


@pytest.mark.parametrize(
    ("caller", "status", "reason"),
    [({"key": "wrong-key"}, 401, "key"), ({}, 401, "key"), ({"ip": BLOCKED}, 403, "blocked")],
)
def test_a_stranger_is_refused_before_the_body_in_each_dialect(wire, caller, status, reason):
    for path, reason_in in REASONS.items():
        answer = wire().announce(4 * MIB, path, **caller).answer()

        assert (answer.status, answer.headers["Connection"]) == (status, "close"), path
        assert reason in reason_in(json.loads(answer.text))


@pytest.mark.parametrize("size", [4 * MIB, None])
def test_a_caller_at_a_limit_is_refused_before_the_body_in_each_dialect(server, engine, wire, size):
    key, gate = server.add_key(simultaneous=1), engine.hold()
    with begin(server, key=key):
        gate.wait()
        for path, reason_in in REASONS.items():
            answer = wire().announce(size, path, key=key).answer()

            assert answer.status == 429, path
            assert int(answer.headers["Retry-After"]) >= 1
            assert "at once" in reason_in(json.loads(answer.text))


def test_those_who_send_a_large_body_with_a_wrong_key_still_get_their_answer(wire, memory):
    content = many_parts()

    answers = in_parallel(lambda _: wire().post(content, CHAT, key="wrong").answer(), range(20))

    assert {answer.status for answer in answers} == {401}
    assert memory.growth < 20 * MIB


def test_unfinished_uploads_hold_little_and_are_not_simultaneous_requests(server, wire, memory):
    key, most = server.add_key(simultaneous=1), b" " * (30 * MIB)
    caller = {"key": key, "ip": "10.0.2.1"}

    uploads = in_parallel(lambda _: wire().announce(31 * MIB, **caller).send(most), range(30))

    wait_until(lambda: sum(it.has_news for it in uploads) == 27)
    assert {it.answer().status for it in uploads if it.has_news} == {429}
    assert memory.growth < 200 * MIB
    assert generate(server, **caller).text == words(5)


def test_very_many_parts_are_joined(engine, wire, key):
    engine.reply("Yes")
    parts = [{"type": "text", "text": "a"}] * 2000
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 2}

    assert wire().post(body, CHAT, key=key).answer().status == 200
    assert "\n".join("a" * 2000) in engine.last.prompt
    assert "context" in wire().post(many_parts(), CHAT, key=key).answer().text


def test_a_huge_prompt_with_half_an_emoji_is_mended_and_trimmed(engine, wire, key):
    content = json.dumps({"prompt": "word " * 6_000_000 + "end \ud83d", "max_length": 2}).encode()

    assert wire().post(content, key=key).answer().status == 200
    assert engine.last.prompt.endswith("word end \ufffd")


def test_waiting_prompts_keep_and_log_only_what_is_sent(server, engine, wire, key, memory):
    # The context is small so that the stand-in has little to tokenize.
    gate, content = engine.hold(), story(8_000_000, max_context_length=2048)
    size_of_pieces = "SELECT TOTAL(LENGTH(text)) AS size FROM pieces"
    of_earlier_tests = server.sql(size_of_pieces)[0]["size"]

    calls = in_parallel(lambda _: wire().post(content, key=key), range(30))
    wait_until(
        lambda: sum(server.stats()["queue"][it] for it in ("queued", "processing")) == 30,
        timeout=30,  # 240 MB are parsed
    )
    assert memory.growth < 30 * len(content)
    gate.release()

    assert {call.answer().status for call in calls} == {200}
    assert len(server.rows(30)) == 30
    stored = server.sql(size_of_pieces)[0]["size"] - of_earlier_tests
    assert 0 < stored <= sum(map(len, set(engine.prompts)))


def test_an_idle_websocket_keeps_nothing_of_its_last_request(server, cleanup, memory):
    content = story(16 * MIB).decode()
    for _ in range(12):
        websocket = cleanup.enter_context(connect(server.ws_url + "/v1/stream", proxy=None))
        websocket.send(content)
        assert "401" in websocket.recv(20)

    assert memory.growth < 120 * MIB


def test_a_blocked_address_cannot_send_a_large_frame(server):
    headers = {"X-Forwarded-For": BLOCKED}
    url = server.ws_url + "/v1/stream"
    with connect(url, proxy=None, additional_headers=headers, compression=None) as websocket:
        send_unfinished(websocket, 200 * KIB)

        assert "blocked" in websocket.recv(10)


def test_repeated_refusals_are_counted_and_not_stored_whole(server, wire):
    headers = {f"X-Filler-{number}": "x" * 500 for number in range(40)}
    connection = wire()

    answers = [
        connection.post(story(50), ip=BLOCKED, headers=headers).answer() for _ in range(1100)
    ]

    assert (answers[0].status, 429 in {it.status for it in answers}) == (403, True)
    assert all("blocked" in it.text for it in answers)
    wait_until(lambda: not any((server.data_dir / "journal").iterdir()))
    assert len(json.dumps(server.sql("SELECT * FROM prompts"))) < MIB


def test_a_body_that_is_cut_short_is_not_served(engine, wire, key):
    connection = wire().announce(100, key=key).send(story(20))
    connection.socket.shutdown(1)

    assert "cut off" in connection.answer().text
    assert not engine.generations


def test_a_body_in_chunks_of_one_byte_is_served(wire, key):
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in story(20 * KIB))

    assert wire().announce(None, key=key).send(chunks).send_chunk(b"").answer().status == 200


def test_a_preflights_body_is_not_read(wire):
    answer = wire().announce(1 << 40, method="OPTIONS").answer()

    assert (answer.status, answer.headers["Connection"]) == (204, "close")


@pytest.mark.parametrize(("kib", "status"), [(60, 200), (66, 431), (400, 431)])
def test_headers_may_take_64_kib_in_all(wire, key, kib, status):
    headers = {f"X-Filler-{number}": "x" * (6 * KIB) for number in range(kib // 6)}

    assert wire().post(story(20), key=key, headers=headers).answer().status == status


def test_large_headers_are_bounded_in_all_and_leave_room_for_ordinary_ones(server, key, memory):
    headers = {f"X-Filler-{number}": "x" * (6 * KIB) for number in range(10)}

    def status_of(connection):
        return connection.announce(0, "/health", "GET", headers=headers).answer().status

    with contextlib.ExitStack() as held:
        statuses = (status_of(held.enter_context(Wire(server))) for _ in range(700))

        assert next(it for it in statuses if it != 200) == 503
        assert generate(server, key=key).text == words(5)
        assert memory.growth < 200 * MIB
    with Wire(server) as connection:
        server.stats()  # by now it has seen them close
        assert status_of(connection) == 200


def test_at_a_low_file_limit_idle_connections_go_first_and_streams_wait(
    make_server, make_engine, cleanup
):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    engine = make_engine()
    server = make_server(engine, concurrent_gens=1000, start=False)
    server.start(command=["sh", "-c", 'ulimit -n 1024; exec "$@"', "sh", *forking.COMMAND, "serve"])
    memory, gate = Memory(server), engine.hold(after=1, when="first")
    with begin(server, "chat-stream", "first") as oldest:
        gate.wait()
        idle = [cleanup.enter_context(Wire(server)) for _ in range(1100)]

        assert generate(server).text == words(5)
        assert (idle[0].has_news, idle[-1].has_news) == (True, False)
        gate.release()
        assert oldest.finish().text == words(5)

    gate = engine.hold(after=1)
    streams = [begin(server, "chat-stream", ip=f"10.0.{n // 250}.{n % 250}") for n in range(750)]
    gate.wait(150, timeout=30)
    gate.release()

    assert {stream.finish().text for stream in streams} == {words(5)}
    assert {row["outcome"] for row in server.rows(752)} == {"served"}
    assert memory.growth < 200 * MIB


def test_waiting_prompts_that_end_in_an_emoji_peak_under_twice_their_size(
    make_server, make_engine, cleanup
):
    engine = make_engine(context=2048)
    server, gate = make_server(engine), engine.hold()
    content = json.dumps({"prompt": "word " * 1_600_000 + "🦙", "max_length": 2}).encode()
    memory = Memory(server)

    def send(number):
        return cleanup.enter_context(Wire(server)).post(content, ip=f"10.4.0.{number}")

    calls = in_parallel(send, range(30))
    wait_until(
        lambda: sum(server.stats()["queue"][it] for it in ("queued", "processing")) == 30, 30
    )
    gate.release()

    assert {call.answer().status for call in calls} == {200}
    assert memory.peak < 2 * 30 * len(content)
