"""A store is away or the clock is wrong, and members pay nothing for it."""

import contextlib
import re
import sqlite3

from tests.support.clients import background, begin, generate, wait_until
from tests.support.processes import ROOT


def test_paid_replies_end_while_the_database_is_locked_and_the_budget_is_put_right(
    make_server, engine
):
    paid = engine.entry(
        serve_as="test-model", overflow_after=0, overflow_daily_tokens=10**6, concurrent_gens=12
    )
    server, gate = make_server(paid), engine.hold(after=1)
    calls = [begin(server, "chat", ip=f"10.5.0.{n}", max_tokens=500, timeout=20) for n in range(12)]
    gate.wait(12)

    with contextlib.closing(sqlite3.connect(server.database_path)) as lock:
        lock.execute("BEGIN EXCLUSIVE")
        gate.release()
        used = sum(call.finish().body["usage"]["total_tokens"] for call in calls)

    taken = "SELECT SUM(tokens) AS n FROM overflow_days"
    wait_until(
        lambda: server.sql(taken)[0]["n"] == used, 30, lambda: f"{used}: {server.sql(taken)}"
    )


def test_a_batch_of_embeddings_keeps_its_place_while_redis_is_away(
    make_server, make_engine, real_redis
):
    engine = make_engine(kind="embedding")
    server, gate = make_server(engine, redis_url=real_redis.url), engine.hold(times=1)
    body = {"input": [f"text {number}" for number in range(600)]}
    answer = background(server.post, "/v1/embeddings", body, timeout=60)
    gate.wait()

    real_redis.kill()
    gate.release()
    # A new request waits for Redis as long as this one would have, and is then refused.
    for _ in range(2):
        assert server.post("/v1/embeddings", {"input": "x"}, ip="10.5.1.1").status_code == 503
    real_redis.start()

    assert len(answer.result(60).json()["data"]) == 600


def test_a_clock_that_steps_back_lengthens_no_limit_per_minute(make_server, engine):
    server = make_server(
        engine, tiers={"slow": {"requests_per_minute": 1}}, token_counts_per_minute=1
    )
    key, redis = server.add_key(tier="slow"), server.redis()
    assert generate(server, key=key).status == 200
    assert server.post("/extra/tokencount", {"prompt": "one"}).ok

    # To the server, this is as if the clock had been an hour ahead until now.
    (minute,), (counts,) = redis.keys("llm:minute:*"), redis.keys("llm:throttle:count:*")
    redis.zincrby(minute, 3600, redis.zrange(minute, 0, 0)[0])
    redis.expire(counts, 3660)

    for refused in (generate(server, key=key), server.post("/extra/tokencount", {"prompt": "two"})):
        assert 0 < int(refused.headers["Retry-After"]) <= 60


def test_the_usage_of_dropped_rows_is_added_up_and_stays_exact(make_server, engine):
    server = make_server(engine, max_journal_bytes=500, concurrent_gens=8)
    key = server.add_key()
    server.sql("ALTER TABLE daily_usage RENAME TO elsewhere")

    assert all(generate(server, key=key, max_tokens=1).status == 200 for _ in range(1100))
    wait_until(lambda: sum(map(server.redis().hlen, server.redis().keys("llm:unwritten:*"))) < 200)
    server.sql("ALTER TABLE elsewhere RENAME TO daily_usage")

    total = "SELECT SUM(requests) AS n, SUM(response_tokens) AS t FROM daily_usage"
    wait_until(
        lambda: server.sql(total) == [{"n": 1100, "t": 1100}], what=lambda: server.sql(total)
    )


def test_dockers_health_check_passes_while_the_engine_is_down(make_server, engine):
    path = re.search(r"HEALTHCHECK.*:5000(/[\w/]+)", (ROOT / "config/Dockerfile").read_text())[1]
    engine.stop()

    server = make_server(engine, wait="port")

    assert (server.get(path).status_code, server.get("/health").status_code) == (200, 503)
