"""Agents' sessions beside chats, on a modelled GPU that has a real prefix cache."""

import json
import re
import subprocess
import sys

import pytest
import requests

from tests.support.dialects import ask, start, user
from tests.support.fleet import Admin
from tests.support.ports import HOST, free_port, is_listening
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

ENDLESS = "{{think=0 say=4000 call=0}}"


class Gpu:
    def __init__(self, cleanup, **keys):
        port = free_port()
        usual = {"step_ms": 20, "per_seq_ms": 0, "prefill": 8000, "kv": 13_000, "context": 12_000}
        keys = json.dumps([usual | keys | {"port": port}])
        process = subprocess.Popen([sys.executable, "-m", "benchmarks.fleet.serve", keys], cwd=ROOT)
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)
        wait_until(lambda: is_listening(port), 30)
        self.url = f"http://{HOST}:{port}"

    def entry(self):
        return {"backend_url": self.url}

    def counts(self):
        return requests.get(f"{self.url}/_sim", timeout=5).json()


def prompt(name, words=4500, script=""):
    return " ".join([name] * words) + f" {script}"


def running(server, cleanup, name, words=4500):
    stream = start(
        server,
        "chat-stream",
        prompt(name, words, ENDLESS),
        max_tokens=4000,
        ip=f"10.0.0.{ord(name[0])}",
    )
    cleanup.enter_context(stream).read()
    return stream


def test_a_session_waits_for_memory_on_every_worker_and_through_a_restart_of_redis(
    make_server, cleanup, real_redis
):
    server = make_server(Gpu(cleanup), workers=2, redis_url=real_redis.url)
    admin = Admin(server)
    ann, _ = (running(server, cleanup, name) for name in ("ann", "ben"))

    with start(server, "chat-stream", prompt("cat")) as cat:
        stream = cat._connection.getresponse()
        assert re.match(rb": queued position=1 wait=[1-9]", stream.readline())
        assert ask(server, "chat", "Hello").status == 200
        memory = admin.backend("backend-1")["memory"]
        assert (memory["size"], memory["sessions"], memory["waiting"]) == (12_992, 2, 1)
        assert 9000 < memory["in_use"] < 12_000
        assert 'backend_waiting_for_memory{backend="backend-1"} 1' in server.get("/metrics").text
        listed = admin.call("GET", "/live")["requests"]
        assert [request["needs_memory"] for request in listed] == [False, False, True]

        real_redis.restart()
        wait_until(lambda: real_redis.client.hlen("llm:tickets") == 3)
        wait_until(lambda: not real_redis.client.exists("llm:paused"), 15)
        wait_until(lambda: server.stats()["models"]["org/sim"]["waiting_for_memory"] == 1)

        ann.drop()
        assert stream.read().endswith(b"data: [DONE]\n\n")


def test_no_request_times_out_while_it_is_held_for_memory(make_server, cleanup):
    server = make_server(Gpu(cleanup, kv=14_400), queue_timeout=2)
    for name in ("ann", "ben"):
        running(server, cleanup, name)

    answer = ask(server, "chat", prompt("cat", 4000))

    assert (answer.status, 0.7 < server.row_of(answer)["queue_time"] < 2) == (200, True)


@pytest.mark.parametrize("dialect", ["chat", "anthropic"])
def test_a_long_prompt_goes_whole_alone_and_in_slices_beside_others(make_server, cleanup, dialect):
    gpu = Gpu(cleanup, kv=50_000)
    server = make_server(gpu)
    ask(server, dialect, prompt("ann", 8000))
    assert gpu.counts()["served"] == 1
    running(server, cleanup, "ben", 10)
    before = gpu.counts()

    answer = ask(server, dialect, prompt("cat", 8000), max_tokens=20)

    added = {name: count - before[name] for name, count in gpu.counts().items()}
    assert added["served"] > 4
    assert added["seen"] - added["hit"] < 8600, "each token is read once"
    assert (answer.text.split()[-1], answer.usage) == ("w15", (8002, 16))
    assert [row["prompt_tokens"] for row in server.rows(2)] == [8002] * 2


def test_slices_end_on_an_engine_that_does_not_keep_them(make_server, cleanup):
    gpu = Gpu(cleanup, kv=50_000, keeps_prefixes=False)
    server = make_server(gpu)
    running(server, cleanup, "ben", 10)
    served = []

    for name in ("cat", "dan", "eve"):
        assert ask(server, "chat", prompt(name, 8000)).status == 200
        served.append(gpu.counts()["served"] - sum(served))

    assert served == [3, 3, 1]


def test_those_who_wait_while_an_engine_reads_slowly_cost_it_no_slots(
    make_server, cleanup, real_redis
):
    gpu = Gpu(cleanup, kv=300_000, prefill=1300)
    server = make_server(gpu, redis_url=real_redis.url)
    other = make_server(gpu, redis_url=real_redis.url, database_path=server.database_path)
    running(other, cleanup, "ben", 10)  # So the node without the long prompt takes the samples.
    wait_until(lambda: real_redis.client.keys("llm:sampled:*"))
    long = start(server, "chat", prompt("ann"), ip="10.0.0.1")
    wait_until(lambda: gpu.counts()["seen"] > 4500)

    chats = [start(other, "chat", "Hello", ip=f"10.0.1.{number}") for number in range(3)]

    assert [call.finish().status for call in (long, *chats)] == [200] * 4
    assert Admin(server).backend("backend-1")["slots"] == 16


def test_slices_cost_no_slots_where_the_engine_reports_no_load(make_server, cleanup):
    server = make_server(Gpu(cleanup, kv=50_000, prefill=4000, has_metrics=False))
    for name in ("ann", "ben", "cat"):
        running(server, cleanup, name, 10)

    assert ask(server, "chat", prompt("dan", 8000), max_tokens=2).status == 200

    assert Admin(server).backend("backend-1")["slots"] == 16


def test_an_agents_turns_stay_warm_and_cost_a_tenth(make_server, cleanup):
    gpu = Gpu(cleanup, kv=50_000)
    server, chat = make_server(gpu), [user(prompt("ann", 5000))]
    key = server.add_key(daily_tokens=10_000)

    for _ in range(6):
        answer = ask(server, "chat", chat, key=key, max_tokens=20)
        chat += [{"role": "assistant", "content": answer.text}, user("Go on.")]

    server.rows(6)
    usage = server.get("/api/usage", key=key).json()
    (day,) = usage["usage"]
    assert day["prompt_tokens"] > 30_000
    assert 7600 < day["charged_tokens"] == usage["used"]["tokens_today"] < 7800
    assert gpu.counts()["hit"] > 24_000
