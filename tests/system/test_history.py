"""What a request's timeline and the History tell, on two nodes."""

import csv
import io
import time

import pytest

from tests.support.clients import begin, generate, wait_until
from tests.support.engine import faults
from tests.support.fleet import Admin


def story_of(admin, result):
    return admin.call("GET", f"/requests/{admin.server.row_of(result)['request_id']}")


def events(admin):
    return [event["text"] for event in admin.call("GET", "/history?days=2")["events"]][::-1]


def test_a_moved_reply_names_both_backends_and_is_found_by_each_filter(make_server, make_engine):
    first, second = make_engine(), make_engine()
    second.share_faults(first)
    admin = Admin(server := make_server(first, second))
    plain = story_of(admin, generate(server, "chat", max_tokens=None, stop=["w3"]))
    first.fail(faults.Die(after=2), times=1)

    moved = story_of(admin, generate(server, "chat-stream", max_tokens=8))

    assert [(it["tokens"], it["ended"]) for it in moved["timeline"]] == [
        (2, "failed"),
        (6, "completed"),
    ]
    assert sorted(moved["backends"]) == ["backend-1", "backend-2"]
    assert moved["timeline"][-1]["limit"] == "client"

    def found(query):
        return [row["request_id"] for row in admin.call("GET", f"/requests?{query}")["requests"]]

    other = next(name for name in moved["backends"] if name not in plain["backends"])
    for query in ("trouble=moved", "trouble=cut", f"backend={other}"):
        assert found(query) == [moved["request_id"]], query
    assert moved["request_id"] in found(f"running_at={int(moved['timestamp'] // 60 * 60)}")
    assert found(f"running_at={int(time.time()) + 120}") == found("slow=60") == []
    by_backend = admin.call("GET", "/usage?by=backend")["rows"]
    assert {row["backend"] for row in by_backend} == {"backend-1", "backend-2"}


def test_a_rush_on_two_nodes_counts_exactly_and_survives_a_restart(
    make_server, engine, real_redis, storage
):
    config = {
        "redis_url": real_redis.url,
        "concurrent_gens": 1,
        "queue_timeout": 2,
        "preempt_after": 0,
    }
    nodes = [make_server(engine, **config | storage) for _ in range(2)]
    admin, gate = Admin(nodes[0]), engine.hold(times=1)
    running = begin(nodes[0], "chat")
    gate.wait()
    late = [begin(nodes[n % 2], "chat", ip=f"10.6.0.{n}") for n in range(8)]
    assert {call.finish().status for call in late} == {503}
    gate.release()
    results = [running.finish(), *(generate(nodes[n % 2], "chat") for n in range(11))]
    nodes[0].rows(20)
    nodes[0].restart()

    history = admin.call("GET", "/history?days=2")

    sums = [sum(hour[name] for hour in history["hours"]) for name in ("served", "timed_out")]
    assert sums == [len(results), 8]
    assert sum(hour["attempts"] for hour in history["backends"]) == 12
    assert max(hour["max_wait"] for hour in history["hours"]) >= 2
    assert history["summary"].endswith("timed out. All slots of test-model were taken.")
    timings = admin.call("GET", "/usage")["timings"]
    assert (timings["timed_out"], timings["wait"]["p90"] >= 2) == (8, True)
    assert len(admin.call("GET", "/requests?slow=1.9")["requests"]) == 9
    table = nodes[1].get("/admin/api/history?days=2&format=csv", key=admin.key).text
    assert sum(int(row["timed_out"]) for row in csv.DictReader(io.StringIO(table))) == 8
    wait_until(lambda: sum("started on" in text for text in events(admin)) == 3)


def test_each_event_is_told_once_by_two_workers(make_server, engine):
    server = make_server(engine.entry(name="gpu"), workers=2, probe_interval=0.2)
    admin = Admin(server)

    def then(expected, count=1):
        wait_until(
            lambda: sum(expected in text for text in events(admin)) == count,
            15,
            lambda: events(admin),
        )

    engine.stop()
    then("gpu is down")
    engine.start()
    then("gpu is up again")
    for drained in (True, False):
        admin.call("PATCH", "/backends/gpu", {"drained": drained})
    then("put back in service")
    server.cli("maintenance", "on", "--message", "Back at five")
    then("Maintenance began: Back at five")
    server.edit_config(title="Another")
    then(": title.")
    server.restart()
    then("started on", 2)

    assert len(events(admin)) == 8, events(admin)
    assert "gpu is down" in admin.backend("gpu")["last_error"]


def test_history_is_kept_for_ninety_days(make_server, engine):
    server = make_server(engine)
    server.row_of(generate(server))
    wait_until(lambda: server.sql("SELECT * FROM events"))
    server.stop()
    server.sql("UPDATE hourly_requests SET hour = hour - 92 * 86400")
    server.sql("UPDATE hourly_backends SET hour = hour - 89 * 86400")
    server.sql("UPDATE events SET timestamp = 1000")

    server.start()

    wait_until(lambda: not server.sql("SELECT * FROM hourly_requests"))
    assert server.sql("SELECT * FROM hourly_backends")
    assert not server.sql("SELECT * FROM events WHERE timestamp = 1000 AND kind = 'start'")


@pytest.mark.parametrize("query", ["days=8", "until=yesterday", "table=rows", "by=key"])
def test_a_wrong_period_is_named(server, query):
    answer = server.get(f"/admin/api/history?{query}", key=server.add_key(admin=True))

    assert (answer.status_code, query.partition("=")[0] in answer.text) == (400, True)


def test_a_renamed_backend_stays_drained(make_server, engine):
    admin = Admin(server := make_server(engine.entry(name="old")))
    admin.call("PATCH", "/backends/old", {"drained": True})

    server.edit_config(cluster=[engine.entry(name="new")])

    admin.wait_for("new", state="drained")
    admin.call("PATCH", "/backends/new", {"drained": False})
    assert generate(server).status == 200
    assert not server.sql("SELECT * FROM drained_backends")


def test_a_backend_that_has_recovered_clears_with_no_request(server, engine):
    engine.fail(faults.Status(500))
    admin = Admin(server)
    wait_until(lambda: generate(server) and admin.backend("backend-1")["failing"])
    engine.recover()

    wait_until(lambda: server.stats()["models"]["test-model"]["online"], 60, interval=0.5)
    assert engine.last.prompt.count("Hi") == 1


def test_a_failure_stays_with_its_engine_when_the_config_is_reordered(make_server, make_engine):
    broken, sound = make_engine(), make_engine()
    admin = Admin(server := make_server(broken))
    broken.fail(faults.Status(500), times=1)
    failed = generate(server)
    wait_until(lambda: admin.backend("backend-1")["last_error"])

    server.edit_config(cluster=[sound, broken])

    admin.wait_for("backend-1", url=sound.url, last_error=None)
    assert admin.backend("backend-2")["last_error"].startswith("backend-2 failed a request")
    assert story_of(admin, failed)["backends"] == ["backend-2"]
