"""Addresses and text that must go, while the totals stay. The same on SQLite and MariaDB."""

import json
import os
import time

import pytest

from llm_server.accounts.erasing import erase
from llm_server.config.loading import ConfigSource
from llm_server.database.erasure import Subject
from llm_server.database.keys import KeyChanges, issue_key
from llm_server.database.migrations import migrate
from llm_server.database.request_log import forget_old_addresses, insert_rows
from llm_server.database.usage import DAY
from tests.support import forking
from tests.support.stored import make_row

BY_ADDRESS = "SELECT address, requests FROM usage_detail ORDER BY day"


@pytest.fixture
def key_id(database):
    database.run(migrate)
    return database.run(issue_key, KeyChanges())[1].id


def test_the_command_erases_many_rows_and_a_stopped_servers_journal(
    storage, database, sql, key_id, tmp_path
):
    columns = {"token": key_id, "prompt": "A confession", "timestamp": time.time()}
    database.run(insert_rows, [make_row(**columns) for _ in range(450)])
    (journal := tmp_path / "journal").mkdir()
    (journal / "1-1.jsonl").write_text(json.dumps(make_row(**columns)) + "\n")
    (config := tmp_path / "config.yml").write_text(
        json.dumps(storage | {"data_dir": str(tmp_path)})
    )

    command = [*forking.COMMAND, "token", "erase", key_id, "--config", config]
    assert forking.run(command, dict(os.environ), 60).returncode == 0

    assert sql("SELECT prompt, ip, COUNT(*) FROM prompts GROUP BY prompt, ip") == [(None, "", 451)]
    assert sql(BY_ADDRESS) == [("", 451)]
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"confession" in path.read_bytes()] == []


def test_a_journal_that_may_not_be_empty_is_warned_of(storage, database, key_id):
    settings = ConfigSource(flags=storage).load()

    assert "Erase again" in erase(database, settings, Subject("key", key_id), lambda: False).warning


def test_old_addresses_go_from_the_totals(database, sql, key_id):
    old = [make_row(ip=ip, timestamp=time.time() - 9 * DAY) for ip in ("192.0.2.1", "192.0.2.2")]
    database.run(insert_rows, [*old, make_row(ip="192.0.2.3")])

    for _ in range(2):
        database.run(forget_old_addresses, time.time() - 7 * DAY)

    assert sql(BY_ADDRESS) == [("", 2), ("192.0.2.3", 1)]
