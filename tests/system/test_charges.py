"""What a key is charged, and that its limit, `/api/usage` and the reports agree about it."""

import contextlib
import json
import sqlite3

import pytest

from tests.support.clients import begin, generate, row_of, wait_until
from tests.support.engine import words
from tests.support.sharing import shared_server

pytestmark = pytest.mark.xdist_group("charges")

engine, server = shared_server(concurrent_gens=8, simultaneous_requests_per_ip=8)


def usage(server, key):
    response = server.get("/api/usage", key=key)
    assert response.ok, response.text
    return response.json()


def reported(server, key):
    """Its tokens, as `/api/usage` lists them by day."""
    return sum(it["prompt_tokens"] + it["response_tokens"] for it in usage(server, key)["usage"])


def ignore_max_tokens(engine, monkeypatch):
    generate = engine.generate

    def heedless(request, connection, job, send):
        job.max_tokens = 60_000
        generate(request, connection, job, send)

    monkeypatch.setattr(engine, "generate", heedless)


def test_all_choices_are_charged_when_the_client_leaves(server, engine):
    engine.hold(after=20)

    with begin(server, "completions-stream", n=8, max_tokens=250) as call:
        call.read(20)  # of the first choice; the others' last tokens may be on their way

    assert 8 * 19 < row_of(server, call.result)["response_tokens"] <= 8 * 20


def test_all_choices_are_charged_when_we_enforce_the_stop(make_server, make_engine):
    engine = make_engine("hosted")
    server = make_server(engine)
    stops = [*(f"never{number}" for number in range(8)), " w20"]  # more than the engine takes

    result = generate(server, "chat", n=8, max_tokens=250, stop=stops)

    assert result.text == words(20)
    assert " w20" not in engine.last.body.get("stop", ())
    assert 8 * 20 <= row_of(server, result)["response_tokens"] <= 8 * 22


def test_a_beam_search_that_takes_too_long_runs_once_and_is_charged(make_server, make_engine):
    engines = [make_engine(first_delay=60), make_engine(first_delay=60)]
    server = make_server(*engines, first_token_timeout=1)

    result = generate(server, "kobold", max_tokens=50, num_beams=4)

    assert "beam search did not end" in result.shown
    assert sum(len(it.generations) for it in engines) == 1
    assert row_of(server, result)["response_tokens"] == 4 * 50


def test_a_beam_search_that_the_client_leaves_is_charged(server, engine):
    key, gate = server.add_key(), engine.hold()

    with begin(server, "kobold", max_tokens=50, num_beams=4, key=key):
        gate.wait()

    assert wait_until(lambda: usage(server, key)["usage"])[0]["response_tokens"] == 4 * 50


@pytest.mark.parametrize("api", ["chat", "kobold-sse"])
def test_an_engine_that_ignores_max_tokens_is_cut_near_it(server, engine, monkeypatch, api):
    ignore_max_tokens(engine, monkeypatch)
    engine.reply(*[" word"] * 5000)

    result = generate(server, api, max_tokens=16)

    assert result.complete
    assert 16 <= result.text.count("word") <= 32
    assert row_of(server, result)["response_tokens"] == 16
    engine.wait_running(0)


def test_a_billion_reported_tokens_do_not_lock_the_key(server, engine):
    key = server.add_key(daily_tokens=10**5)
    engine.reply(usage=(10**9, 10**9))

    results = [generate(server, "chat", key=key) for _ in range(2)]

    assert [it.status for it in results] == [200, 200]
    assert results[0].usage["completion_tokens"] == 5
    assert results[0].usage["prompt_tokens"] == engine.context
    assert usage(server, key)["used"]["tokens_today"] <= 2 * results[0].usage["total_tokens"]


def test_a_billion_tokens_reported_for_an_embedding_are_not_believed(make_server, make_engine):
    def embed(request, connection):
        rows = [{"object": "embedding", "index": 0, "embedding": [0.6, 0.8]}]
        counts = {"prompt_tokens": 10**9, "total_tokens": 10**9}
        connection.respond(200, {"object": "list", "data": rows, "usage": counts})

    engine = make_engine()
    engine.routes["POST", "/v1/embeddings"] = embed
    server = make_server(engine, models={"test-model": {"kind": "embedding"}})

    answer = server.post("/v1/embeddings", {"model": "test-model", "input": "Hello"}).json()

    assert answer["usage"]["prompt_tokens"] == engine.context


def test_ten_tokens_to_a_chunk_with_no_count_are_estimated_from_the_text(server, engine):
    engine.reply(*[" the" * 10] * 20, usage=(0, 0))

    result = generate(server, "chat", " the" * 100, max_tokens=500)

    assert 150 <= result.usage["completion_tokens"] <= 250
    assert 75 <= result.usage["prompt_tokens"] <= 175


def test_a_budget_that_is_only_set_aside_is_not_called_spent(server, engine):
    key, gate = server.add_key(daily_tokens=1000), engine.hold(after=1)
    engine.reply(length=3)
    chats = [begin(server, "chat", max_tokens=600, key=key) for _ in range(2)]
    gate.wait(2)

    third, meanwhile = generate(server, "chat", key=key), usage(server, key)
    gate.release()

    assert third.status == 429
    assert "in progress" in third.error
    assert 1 <= int(third.headers["Retry-After"]) <= 30
    assert meanwhile["used"] == {"uses": 0, "tokens_today": 0}
    assert (meanwhile["in_progress"]["uses"], meanwhile["remaining"]["tokens_today"]) == (2, 0)
    assert [it.finish().status for it in chats] == [200, 200]
    assert generate(server, "chat", key=key).status == 200


def spend_all(server, engine, key):
    """Of a budget of 30 tokens."""
    engine.reply("Hi", usage=(9, 1))
    assert [generate(server, key=key).status for _ in range(4)] == [200, 200, 200, 429]


def assert_all_agree(server, key):
    wait_until(lambda: reported(server, key) == 30)
    assert usage(server, key)["used"] == {"uses": 3, "tokens_today": 30}
    assert generate(server, key=key).status == 429
    by_key = json.loads(server.cli("usage", "--by", "key", "--format", "json").stdout)
    own = next(it for it in by_key if it["key"] == usage(server, key)["key"]["id"])
    assert own["prompt_tokens"] + own["response_tokens"] == 30


def test_a_dropped_row_still_counts_everywhere(make_server, engine):
    server = make_server(engine, max_journal_bytes=100)
    key = server.add_key(daily_tokens=30)

    spend_all(server, engine, key)

    assert_all_agree(server, key)
    assert not server.sql("SELECT * FROM prompts")
    wait_until(lambda: not server.redis().keys("llm:unwritten:*"))


def test_a_row_that_the_database_refuses_still_counts_everywhere(server, engine, cleanup):
    key = server.add_key(daily_tokens=30)
    server.sql("CREATE TRIGGER no BEFORE INSERT ON prompts BEGIN SELECT RAISE(ABORT, 'no'); END")
    cleanup.callback(server.sql, "DROP TRIGGER no")

    spend_all(server, engine, key)

    assert_all_agree(server, key)
    wait_until(lambda: not server.redis().keys("llm:unwritten:*"))


def test_usage_agrees_with_the_limit_while_rows_wait_for_the_database(server, engine):
    key = server.add_key(daily_tokens=30)

    with contextlib.closing(sqlite3.connect(server.database_path)) as lock:
        lock.execute("BEGIN EXCLUSIVE")
        spend_all(server, engine, key)
        meanwhile = usage(server, key)

    assert meanwhile["used"] == {"uses": 3, "tokens_today": 30}
    assert meanwhile["remaining"]["tokens_today"] == 0
    assert_all_agree(server, key)


def test_usage_agrees_with_the_limit_while_the_database_cannot_be_read(server, engine, cleanup):
    key = server.add_key(daily_tokens=30)
    spend_all(server, engine, key)
    wait_until(lambda: reported(server, key) == 30)

    server.sql("ALTER TABLE daily_usage RENAME TO away")
    cleanup.callback(server.sql, "ALTER TABLE away RENAME TO daily_usage")

    assert usage(server, key)["used"] == {"uses": 3, "tokens_today": 30}


def test_usage_is_told_while_redis_is_away(make_server, engine, real_redis):
    server = make_server(engine, redis_url=real_redis.url)
    key = server.add_key(daily_tokens=30)
    spend_all(server, engine, key)

    real_redis.kill()

    wait_until(lambda: usage(server, key)["used"] == {"uses": 3, "tokens_today": 30})
