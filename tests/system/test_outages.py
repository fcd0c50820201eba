"""The death or stall of a worker, a node, Redis, the database or a client."""

import contextlib
import os
import re
import resource
import signal
import socket
import sqlite3
import time

import psutil
import pytest
from websockets.exceptions import ConnectionClosedOK

from tests.support.clients import APIS, STREAMING_APIS, begin, generate, wait_until
from tests.support.engine import words


def hold_running_and_waiting(server, engine):
    """One stream is held after two tokens, and three requests wait behind it, in order."""
    gate = engine.hold(after=2, when="running")
    running = begin(server, "chat-stream", "running", max_tokens=9, timeout=60)
    running.read(2)
    waiting = []
    for number in range(3):
        waiting.append(begin(server, "kobold", f"w{number}", ip=f"10.0.2.{9 - number}", timeout=60))
        server.wait_queue(queued=number + 1)
    return gate, running, waiting


def served(server, count):
    """The ids of that many rows. Requests that had run for a while have rows too."""
    query = "SELECT request_id FROM prompts WHERE outcome = 'served' ORDER BY timestamp"
    wait_until(lambda: len(server.sql(query)) >= count)
    return [row["request_id"] for row in server.sql(query)]


def test_a_killed_workers_slots_come_back_and_its_rows_arrive(make_server, engine):
    server = make_server(engine, concurrent_gens=1, simultaneous_requests_per_ip=2, lease_timeout=3)
    with locked(server):  # so that these rows are only in the journal
        answered = [generate(server).headers["X-Request-Id"] for _ in range(3)]
        hold_running_and_waiting(server, engine)
        os.kill(*server.worker_pids(), signal.SIGKILL)

    assert generate(server, timeout=15).text == words(5)

    assert served(server, 4)[:3] == answered
    server.wait_idle()


def test_a_reply_that_is_killed_midway_gets_a_row_and_a_charge(make_server, engine):
    server, gate = make_server(engine), engine.hold(after=7)
    key = server.add_key()
    running = begin(server, "chat-stream", "A secret", max_tokens=20, key=key)
    gate.wait()

    def noted():
        files = (server.data_dir / "journal").glob("*.running")
        return b"".join(path.read_bytes() for path in files)

    wait_until(lambda: b'"response_tokens":7' in noted())
    assert b"A secret" not in noted()
    server.kill()
    assert not running.finish().complete

    [row] = server.start().rows(1)
    assert (row["outcome"], row["response_tokens"], row["charged"]) == ("failed", 7, True)
    assert row["error"].startswith("interrupted")
    wait_until(lambda: server.get("/api/usage", key=key).json()["used"]["tokens_today"] > 7)


def test_a_killed_node_loses_no_answered_request(make_server, engine, real_redis):
    config = {"concurrent_gens": 1, "redis_url": real_redis.url, "lease_timeout": 3}
    doomed, other = make_server(engine, workers=2, **config), make_server(engine, **config)
    with locked(doomed):
        answered = [generate(doomed).headers["X-Request-Id"] for _ in range(20)]
        hold_running_and_waiting(doomed, engine)
        doomed.kill()
    journal = next((doomed.data_dir / "journal").glob("*.jsonl"))
    assert journal.stat().st_mode & 0o777 == 0o600
    with journal.open("ab") as file:
        file.write(b'{"request_id": "half a ro')

    assert generate(other, timeout=15).text == words(5)
    doomed.start()

    assert served(doomed, 20) == answered
    wait_until(lambda: not list((doomed.data_dir / "journal").iterdir()))
    other.wait_idle()


def test_redis_restarting_empty_loses_nothing(make_server, engine):
    server = make_server(engine, concurrent_gens=1, workers=2)
    gate, running, waiting = hold_running_and_waiting(server, engine)

    os.kill(server.redis().info()["process_id"], signal.SIGKILL)
    server.wait_for_log("Starting it again")
    latecomer = begin(server, "kobold", "w3", ip="10.0.2.1")
    wait_until(lambda: server.log().count("Redis is back") == 2)
    server.wait_queue(queued=4, processing=1)
    wait_until(lambda: not server.redis().exists("llm:paused"))
    assert len(engine.generations) == 1
    gate.release()

    assert running.finish().text == words(9)
    assert [call.finish().text for call in (*waiting, latecomer)] == [words(5)] * 4
    assert (engine.prompts[1:], engine.peak) == (["w0", "w1", "w2", "w3"], 1)
    server.wait_idle()


def test_redis_stalling_past_every_lease_loses_nothing(make_server, engine, real_redis):
    # No shorter: on a busy machine, both workers must be back within two fifths of it.
    config = {"redis_url": real_redis.url, "lease_timeout": 5}
    server = make_server(engine, concurrent_gens=1, workers=2, **config)
    gate, running, waiting = hold_running_and_waiting(server, engine)
    last_lease = real_redis.client.zrange("llm:leases", -1, -1, withscores=True)[0][1]

    real_redis.pause()
    refused = generate(server, "chat", "during the stall")
    gate.release()
    assert running.finish().text == words(9)
    wait_until(lambda: "Redis" in server.get("/health").text)
    wait_until(lambda: time.time() > last_lease + 2, timeout=20)
    real_redis.resume()

    assert (refused.status, "Redis" in refused.error) == (503, True)
    assert [call.finish().text for call in waiting] == [words(5)] * 3
    assert (engine.prompts[1:], engine.peak) == (["w0", "w1", "w2"], 1)
    server.wait_idle()


@contextlib.contextmanager
def locked(server):
    with contextlib.closing(sqlite3.connect(server.database_path)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        yield


def test_rows_wait_for_a_locked_database(server):
    with locked(server):
        assert [generate(server, api).text for api in APIS] == [words(5)] * len(APIS)
        server.wait_for_log("Rows will wait in the journal")
        assert generate(server).text == words(5)

    server.rows(len(APIS) + 1)
    assert server.sql("SELECT requests FROM daily_usage") == [{"requests": len(APIS) + 1}]


def test_rows_wait_for_a_database_that_cannot_grow(server):
    (worker,) = server.worker_pids()
    unlimited = resource.prlimit(worker, resource.RLIMIT_FSIZE)
    prompt = "word " * 1000
    # No file of the worker's may pass this size. The database needs more for these rows than the
    # journal does, since every commit rewrites a page of each index.
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (100_000, unlimited[1]))

    served = 0
    while "Rows will wait in the journal" not in server.log():
        assert generate(server, prompt=prompt).text == words(5)
        served += 1
        journal = server.data_dir / "journal"
        wait_until(
            lambda journal=journal: not any(journal.iterdir()) or "will wait" in server.log()
        )
    assert generate(server, prompt=prompt).text == words(5)
    resource.prlimit(worker, resource.RLIMIT_FSIZE, unlimited)

    assert {row["prompt"] for row in server.rows(served + 1)} == {prompt}


def test_a_full_journal_drops_rows_loudly_and_serving_goes_on(make_server, engine):
    server = make_server(engine, max_journal_bytes="4KB")

    with locked(server):
        results = [generate(server) for _ in range(20)]
        metrics = server.get("/metrics").text

    assert [(result.status, result.text) for result in results] == [(200, words(5))] * 20
    dropped = int(float(re.search(r"^llm_server_log_dropped_rows_total (\S+)", metrics, re.M)[1]))
    assert "REQUESTS ARE NOT BEING LOGGED" in server.log()
    assert 0 < dropped < 20
    server.rows(20 - dropped)


def test_sigterm_finishes_running_replies_and_leaves_nothing(make_server, engine):
    server = make_server(engine, concurrent_gens=1, workers=2)
    idle_websocket = begin(server, "websocket")
    idle_websocket.read_to_end()
    gate, running, waiting = hold_running_and_waiting(server, engine)

    with idle_websocket, socket.create_connection(("127.0.0.1", server.port)):
        server.terminate()
        refused = [call.finish() for call in waiting]
        with pytest.raises(ConnectionClosedOK):
            idle_websocket.websocket.recv(10)
        wait_until(lambda: len(server.worker_pids()) == 1)
        health = server.get("/health")
        gate.release()
        assert running.finish().text == words(9)
        wait_until(lambda: not server.process.members(), timeout=5)

    assert all(it.status == 503 and "shutting down" in it.error for it in refused)
    assert (health.status_code, "shutting down" in health.text) == (503, True)
    assert server.process.wait(5) == 0
    server.rows(5, timeout=0)


def test_a_reply_that_outlasts_the_grace_ends_in_an_error(make_server, engine, real_redis):
    server = make_server(engine, shutdown_grace=0.2, redis_url=real_redis.url)
    gate = engine.hold(after=2)
    calls = [begin(server, api, ip=f"10.0.2.{n}") for n, api in enumerate(STREAMING_APIS)]
    gate.wait(len(calls))

    assert server.stop() == 0

    for result in (call.finish() for call in calls):
        assert result.shown.startswith(words(2))
        assert "shutting down" in result.shown
    assert {row["outcome"] for row in server.rows(len(calls), timeout=0)} == {"failed"}
    assert not real_redis.client.exists("llm:tickets", "llm:leases")


def test_a_client_that_stops_reading_holds_no_slot_and_is_let_go(make_server, make_engine):
    engine = make_engine(context=100_000)
    server = make_server(engine, concurrent_gens=1, send_timeout=1, log_prompts=False)
    # More than the kernel will buffer, and too random to compress.
    engine.reply(*(os.urandom(1024).hex() for _ in range(4000)), when="flood")
    worker = psutil.Process(*server.worker_pids())

    for upgrade in (False, True):
        with unread_request(server, upgrade) as client:
            wait_until(lambda upgrade=upgrade: engine.prompts.count("flood") > upgrade)
            assert generate(server).text == words(5)
            port = client.getsockname()[1]
            wait_until(
                lambda port=port: all(c.raddr[1:] != (port,) for c in worker.net_connections())
            )

    server.wait_idle()


def unread_request(server, upgrade):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", server.port))
    body = b'{"prompt": "flood", "max_tokens": 4000}'
    if upgrade:
        client.sendall(
            b"GET /v1/stream HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
        )
        assert client.recv(1024).startswith(b"HTTP/1.1 101")
        client.sendall(bytes([0x81, 0x80 | len(body), 0, 0, 0, 0]) + body)
    else:
        head = b"POST /extra/generate/stream HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
        client.sendall(head % len(body) + body)
    return client
