"""Slots, limits and order, through real servers."""

import re

import pytest

from tests.support.clients import APIS, begin, generate, in_parallel, wait_until
from tests.support.engine import words


@pytest.fixture
def make_nodes(make_server, engine, real_redis):
    """Two servers with two workers each, on one Redis and one database."""

    def make(**config):
        first = make_server(engine, redis_url=real_redis.url, workers=2, **config)
        config["database_path"] = first.database_path
        return first, make_server(engine, redis_url=real_redis.url, workers=2, **config)

    return make


def test_nodes_and_workers_share_slots_limits_and_order(make_nodes, engine):
    nodes = make_nodes(concurrent_gens=2, simultaneous_requests_per_ip=3)
    key = nodes[0].add_key(priority=5)
    nodes[1].wait_for_key(key)
    gate = engine.hold()

    burst = in_parallel(lambda n: begin(nodes[n % 2], "chat", "burst", ip="10.0.2.1"), range(20))
    refusals = nodes[0].rows(17)
    gate.wait(2)
    calls = []
    for number in range(4):
        options = {"ip": f"10.51.100.{number}", "key": key if number == 3 else None}
        calls.append(begin(nodes[number % 2], "kobold", f"n{number}", **options))
        nodes[0].wait_queue(queued=number + 2, processing=2)
    for started in range(3, 8):
        gate.release_one()
        wait_until(lambda started=started: len(engine.prompts) == started and gate.held == 2)
    gate.release()

    assert {row["status"] for row in refusals} == {429}
    assert sorted(call.finish().status for call in burst) == [200] * 3 + [429] * 17
    assert [call.finish().text for call in calls] == [words(5)] * 4
    assert [prompt for prompt in engine.prompts if "burst" not in prompt] == [
        "n3",
        "n0",
        "n1",
        "n2",
    ]
    assert engine.peak == 2
    nodes[1].wait_idle()


def test_slots_hold_under_a_crowd_on_every_api(make_nodes, engine):
    nodes = make_nodes(concurrent_gens=3)
    engine.pace(0.002)

    def call(number):
        return generate(nodes[number % 2], APIS[number % 7], ip=f"10.0.2.{number}").text

    assert in_parallel(call, range(70)) == [words(5)] * 70
    assert engine.peak == 3
    assert len({row["request_id"] for row in nodes[0].rows(70)}) == 70
    nodes[0].wait_idle()


def test_the_limit_per_address_refuses_in_each_dialect(make_server, engine):
    server = make_server(engine, simultaneous_requests_per_ip=1)
    exempt = server.add_key(priority=0)
    gate = engine.hold(when="held")
    held = begin(server, prompt="held")
    gate.wait()

    results = {api: generate(server, api) for api in APIS}

    assert all("your limit is 1" in result.shown for result in results.values())
    assert results.pop("websocket").complete
    assert all(it.status == 429 and int(it.headers["Retry-After"]) >= 1 for it in results.values())
    assert results["kobold"].body["detail"]["msg"]
    chat = results["chat-stream"]
    assert chat.body["error"]["type"] == "rate_limit_exceeded"
    assert chat.headers["x-ratelimit-limit-requests"] == "1"
    assert chat.headers["x-ratelimit-remaining-requests"] == "0"
    assert re.fullmatch(r"\d+s", chat.headers["x-ratelimit-reset-requests"])
    assert generate(server, key=exempt).status == generate(server, ip="10.0.2.9").status == 200
    gate.release()
    assert held.finish().status == 200
    assert [generate(server).status for _ in range(20)] == [200] * 20  # its place is free at once


def test_a_full_queue_and_a_long_wait_are_refused(make_server, engine):
    server = make_server(engine, concurrent_gens=1, max_queue_length=1, queue_timeout=3)
    gate = engine.hold()
    running = begin(server)
    gate.wait()
    waiting = begin(server, "chat")
    server.wait_queue(queued=1)

    full, late = generate(server, "chat"), waiting.finish()
    gate.release()

    for result, code in ((full, "queue_full"), (late, "queue_timeout")):
        assert (result.status, result.body["error"]["code"]) == (503, code)
        assert int(result.headers["Retry-After"]) >= 1
    assert running.finish().status == 200
    assert [row["outcome"] for row in server.rows(3)] == ["served", "refused", "refused"]
    server.wait_idle()


def test_the_estimated_wait_follows_the_measured_pace(make_server, engine):
    server = make_server(engine, concurrent_gens=1, simultaneous_requests_per_ip=20)
    engine.pace(first_delay=0.5)
    generate(server)
    wait_until(lambda: server.stats()["models"]["test-model"]["tokens_per_second"])
    seconds = server.rows(1)[0]["gen_time"]
    engine.hold()

    calls = []
    for queued in range(11):
        calls.append(begin(server, "chat-stream"))
        server.wait_queue(queued=queued, processing=1)

    assert server.stats()["queue"]["estimated_wait_sec"] == pytest.approx(11 * seconds, rel=0.1)
    comment = re.fullmatch(r"queued position=10 wait=(\d+)s", calls[-1].read_comment())
    assert 10 * seconds - 4 <= int(comment[1]) <= 10 * seconds + 1


def test_a_waiting_request_takes_a_backend_that_comes_up(make_server, make_engine):
    busy, late = make_engine(), make_engine(healthy=False)
    server = make_server(busy, late, concurrent_gens=1)
    gate = busy.hold()
    with begin(server):
        gate.wait()
        waiting = begin(server)
        server.wait_queue(queued=1)

        late.recover()

        assert waiting.finish().text == words(5)
