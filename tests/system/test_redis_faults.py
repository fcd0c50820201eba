"""Redis fails over, loses one key, or is in use by another release."""

import contextlib
import re
import socket
import socketserver
import threading

import pytest

from tests.support.clients import background, begin, generate, wait_until
from tests.support.engine import words
from tests.support.ports import HOST, free_port
from tests.support.processes import ROOT
from tests.support.services import Redis
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("redis-faults")

engine, server = shared_server(concurrent_gens=1, lease_timeout=2)


class Address(socketserver.ThreadingTCPServer):
    """As a managed Redis has: new connections go to `target`, and old ones stay where they are."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__((HOST, free_port()), None)
        self.target = target
        self.url = f"redis://{HOST}:{self.server_address[1]}/0"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, client, _):
        with socket.create_connection((HOST, self.target.port)) as redis:
            background(_pipe, redis, client)
            _pipe(client, redis)


def _pipe(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def test_after_a_failover_the_new_primary_is_used(
    make_server, engine, real_redis, cleanup, tmp_path
):
    primary = Redis(tmp_path)
    cleanup.callback(primary.kill)
    address = cleanup.enter_context(Address(real_redis))
    cleanup.callback(address.shutdown)
    server = make_server(engine, redis_url=address.url, lease_timeout=2)
    gate = engine.hold(after=2, times=1)
    running = begin(server, "chat-stream")
    running.read(2)

    address.target = primary.start()
    real_redis.client.replicaof(HOST, primary.port)

    server.wait_for_log("Redis is back")
    assert [generate(server).text for _ in range(20)] == [words(5)] * 20
    gate.release()
    assert running.finish().text == words(5)
    wait_until(lambda: not primary.client.exists("llm:tickets"))


KEYS = (
    *("tickets", "leases", "owned", "slots", "line", "lanes", "turns", "turn-of", "backends"),
    *("layout", "the rest"),
)


@pytest.mark.parametrize("lost", KEYS)
def test_a_lost_key_costs_no_request_and_no_slot(server, engine, lost):
    redis, gate = server.redis(), engine.hold(after=2, times=1)
    key = server.add_key(max_uses=3, simultaneous=5) if lost == "the rest" else None
    running = begin(server, "chat-stream", "running", key=key)
    running.read(2)
    waiting = []
    for number in range(2):
        waiting.append(begin(server, "kobold", f"w{number}", ip=f"10.0.2.{number}", key=key))
        wait_until(lambda: redis.hlen("llm:tickets") == 1 + len(waiting))

    kinds = {name: name.split(":")[1] for name in redis.keys("llm:*")}
    doomed = [name for name, kind in kinds.items() if lost == (kind if kind in KEYS else KEYS[-1])]
    assert redis.delete(*doomed)
    if lost in KEYS[:-1]:
        wait_until(lambda: redis.exists(*doomed) == len(doomed) or len(engine.generations) > 1)
    gate.release()

    assert [call.finish().text for call in (running, *waiting)] == [words(5)] * 3
    assert engine.prompts[1:] == ["w0", "w1"]
    assert engine.peak == 1 or lost == "slots"  # which look free until the loss is noticed
    server.wait_idle()
    if key:
        wait_until(lambda: server.get("/api/usage", key=key).json()["used"]["uses"] == 3)
        assert generate(server, key=key).status == 403


def writes_to(redis):
    return redis.client.info()["rdb_changes_since_last_save"]


@pytest.mark.parametrize("owner", ["9-0123456789abcdef", "0123456789abcdef"])
def test_another_releases_redis_is_left_alone_until_it_has_stopped(
    make_server, engine, real_redis, owner
):
    redis = real_redis.client
    redis.zadd("llm:leases", {owner: redis.time()[0] + 600})
    redis.hset("llm:tickets", "theirs", "in a form that we cannot read")
    if "-" in owner:  # the first release names no layout
        redis.set("llm:layout", "9")
    server = make_server(engine, redis_url=real_redis.url, start=False)
    key, writes = server.add_key(max_uses=5, admin=True), writes_to(real_redis)

    health = server.start("port").get("/health")
    server.get("/api/usage", key=key)
    server.get("/admin/api/backends", key=key)
    server.get("/api/stats")
    server.stop()

    assert health.status_code == 503
    assert "another release" in server.log()
    assert writes_to(real_redis) == writes, redis.keys()
    if "-" in owner:
        server.start("port")
        redis.delete("llm:leases")
        wait_until(lambda: server.get("/health").ok)
        assert generate(server, key=key).text == words(5)


def test_another_programs_keys_are_left_alone(make_server, engine, real_redis):
    theirs = {"llm:cache:theirs": "1", "llm:theirs": "2", "other": "3"}
    real_redis.client.mset(theirs)
    server = make_server(engine, redis_url=real_redis.url)
    generate(server)

    real_redis.client.delete("llm:layout")  # which has the queue rebuilt
    wait_until(lambda: real_redis.client.exists("llm:layout"))

    assert real_redis.client.mget(theirs) == list(theirs.values())


def test_every_key_that_a_script_names_counts_as_ours():
    scripts = {it.name: it.read_text() for it in (ROOT / "llm_server/queue/lua").rglob("*.lua")}
    ours = re.search(r"OUR_KEYS = \[\[(.*?)]]", scripts["inspect.lua"], re.DOTALL)[1].split()

    assert set(re.findall(r"'llm:([a-z-]+:?)", "".join(scripts.values()))) <= set(ours)
