"""Rows on their way to SQL, and out of it again. The same on SQLite and MariaDB."""

import json
import re
import time

import pytest

from llm_server.commands.common import database_of
from llm_server.database.request_log import insert_rows
from llm_server.database.usage import DAY
from tests.support.clients import APIS, generate, wait_until
from tests.support.engine import Engine, faults
from tests.support.fleet import Admin
from tests.support.server import Server
from tests.support.stored import make_row

# The tests on MariaDB are the longest group already, so these get one of their own.
SQLITE = pytest.param("sqlite", marks=pytest.mark.xdist_group("request log"))


@pytest.fixture(scope="module")
def engine():
    with Engine(context=10_000_000) as engine:
        yield engine


@pytest.fixture(scope="module", params=[SQLITE, "mariadb"])
def shared_server(request, engine):
    is_mysql = request.param == "mariadb"
    mysql = request.getfixturevalue("mariadb").new_database() if is_mysql else None
    with Server(engine, mysql=mysql, log_retention_days=7) as server:
        yield server.start()


@pytest.fixture
def server(shared_server):
    for table in ("prompts", "daily_usage", "visitors", "hourly_load"):
        shared_server.sql(f"DELETE FROM {table}")
    return shared_server


@pytest.fixture(params=[SQLITE, "mariadb"])
def storage(request):
    is_mysql = request.param == "mariadb"
    return {"mysql": request.getfixturevalue("mariadb").new_database()} if is_mysql else {}


def total(server, column="requests"):
    return server.sql(f"SELECT SUM({column}) AS n FROM daily_usage")[0]["n"]


def leave_journal(server, *lines):
    """As a process that was killed would."""
    draft = server.data_dir / "journal" / "draft"
    draft.write_text("\n".join(it if isinstance(it, str) else json.dumps(it) for it in lines))
    return draft.rename(draft.with_name("1-1.jsonl"))


def whole_rows(server, count):
    admin = Admin(server)
    return [admin.call("GET", f"/requests/{row['request_id']}") for row in server.rows(count)]


def test_any_text_is_stored_as_it_was(server, engine):
    prompts = ["🦙 Zoë 日本語 \\ ' \" %s \0 \u2028", "A llama. 🦙\n" * 75_000]
    engine.reply("👩‍👩‍👧", " é", when="🦙")

    for prompt in prompts:
        generate(server, prompt=prompt)

    assert len(prompts[1].encode()) > 1_000_000
    stored = [(row["prompt"], row["response"]) for row in whole_rows(server, 2)]
    assert stored == [(prompt, "👩‍👩‍👧 é") for prompt in prompts]


def test_long_prompts_and_errors_cost_no_row(server, engine):
    engine.fail(faults.Status(400, message="e" * 70_000), when="refused")
    engine.reply("Hi", usage=(2**63, 2**40), when="absurd")

    for prompt in ("before", "p" * 70_000, "refused", "absurd usage", "after"):
        generate(server, prompt=prompt, headers={"User-Agent": "u" * 8000})

    rows = whole_rows(server, 5)
    assert [row["status"] for row in rows] == [200, 200, 400, 200, 200]
    assert rows[1]["prompt"] == "p" * 70_000


def test_a_bad_row_in_a_journal_costs_only_itself(server):
    first, last = make_row(prompt="first"), make_row(prompt="last")
    bad = [make_row(model=None), make_row(status=2**63), {"request_id": "only"}]

    journal = leave_journal(server, first, *bad, last, first, '{"request_id": "cut sh')

    wait_until(lambda: not journal.exists(), timeout=30)
    assert [row["prompt"] for row in server.rows(2)] == ["first", "last"]
    assert total(server) == 3  # the row with the odd status is lost, but its usage still counts


def test_a_journal_that_is_read_twice_counts_once(server):
    row = make_row()

    for _ in range(2):
        journal = leave_journal(server, row)
        wait_until(lambda journal=journal: not journal.exists(), timeout=30)

    assert (len(server.rows(1)), total(server)) == (1, 1)


def fill_with_old_and_new(connection):
    """50,000 rows a month old, of which 250 are in the totals, and 10 from today."""
    month_ago = time.time() - 30 * DAY
    insert_rows(connection, [make_row(timestamp=month_ago, ip="10.0.2.99") for _ in range(250)])
    copied = [name for name, value in make_row().items() if value is not None][1:]
    connection.exec_driver_sql(
        f"INSERT INTO prompts (request_id, {', '.join(copied)}) "
        f"SELECT a.id * 1000000 + b.id, a.{', a.'.join(copied)} "
        "FROM prompts a, prompts b LIMIT 49750"
    )
    insert_rows(connection, [make_row(prompt="today") for _ in range(10)])


def test_old_rows_are_pruned_while_serving_and_their_totals_stay(server):
    database = database_of(server.config_path)
    database.run(fill_with_old_and_new)
    database.close()
    counts, served = set(), []

    def is_pruned():
        served.append(generate(server).status)
        counts.add(server.sql("SELECT COUNT(*) AS n FROM prompts WHERE ip = '10.0.2.99'")[0]["n"])
        return 0 in counts

    wait_until(is_pruned, timeout=90, interval=0.1)

    assert counts - {0, 50_000}, "Requests are answered between batches."
    assert set(served) == {200}
    assert sum(row["prompt"] == "today" for row in server.rows(10 + len(served))) == 10
    assert total(server) == 260 + len(served)
    wait_until(lambda: not server.sql("SELECT * FROM visitors WHERE client = '10.0.2.99'"), 30)


def test_without_log_prompts_no_text_is_written_anywhere(make_server, engine, storage):
    server = make_server(engine, log_prompts=False, **storage)
    engine.reply("private reply", when="private prompt")
    engine.fail(faults.Status(400, message="private error"), when="private mistake")

    for api in APIS:
        generate(server, api, "private prompt", stop=["private stop"], grammar="private grammar")
    generate(server, prompt="private mistake")

    rows = server.rows(len(APIS) + 1)
    assert "private" not in str(rows) + re.sub("private (Redis|networks)", "", server.log())
    assert [row["response_tokens"] for row in rows] == [1] * len(APIS) + [0]


def test_a_connection_that_was_dropped_while_idle_is_replaced(make_server, engine, mariadb, mysql):
    server = make_server(engine, mysql=mysql)
    key = server.add_key()
    server.row_of(generate(server))
    ours = "SELECT id FROM information_schema.processlist WHERE db = %s AND command = 'Sleep'"

    for connection in mariadb.sql(ours, [mysql["database"]]):
        mariadb.sql(f"KILL {connection['id']}")

    assert server.get("/api/usage", key=key).status_code == 200
    generate(server, key=key)
    server.rows(2)


def test_rows_wait_out_an_outage_and_a_crash_and_arrive_once(make_server, engine, mariadb, mysql):
    server = make_server(engine, mysql=mysql, auth_required=True, workers=2)
    key = server.add_key(max_uses=12)
    results = [generate(server, key=key) for _ in range(2)]

    mariadb.kill()
    try:
        results += [generate(server, key=key) for _ in range(11)]
        server.wait_for_log("Rows will wait in the journal")
        assert "llm_server_log_backlog_bytes 0.0" not in server.get("/metrics").text
        server.kill()
    finally:
        mariadb.start()
    server.start()

    assert [result.status for result in results] == [200] * 12 + [403]
    sent = [result.headers["X-Request-Id"] for result in results]
    assert [row["request_id"] for row in server.rows(13)] == sent
    assert total(server) == 12
    assert generate(server, key=key).status == 403


def test_a_running_server_catches_up_when_mariadb_is_back(make_server, engine, mariadb, mysql):
    server = make_server(engine, mysql=mysql)

    mariadb.kill()
    try:
        assert {generate(server).status for _ in range(5)} == {200}
        server.wait_for_log("Rows will wait in the journal")
    finally:
        mariadb.start()

    server.wait_for_log("The database is back")
    assert (len(server.rows(5)), total(server)) == (5, 5)
    wait_until(lambda: not list((server.data_dir / "journal").iterdir()))
