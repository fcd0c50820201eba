"""Erased text leaves the disk, while the server goes on."""

import contextlib
import json
import os
import sqlite3
import threading
import time

from tests.support.clients import background, generate, row_of, wait_until
from tests.support.fleet import Admin

INSERT = (
    "INSERT INTO prompts (request_id, timestamp, ip, token, api, model, outcome, is_error, "
    "status, charged, prompt_tokens, response_tokens, prompt) "
    "VALUES (?, ?, ?, ?, 'kobold', 'm', 'served', 0, 200, 1, 1, 1, ?)"
)


def files_with(server, text):
    def holds(path):
        with contextlib.suppress(FileNotFoundError):
            return path.is_file() and text in path.read_bytes()

    return [path.name for path in server.data_dir.rglob("*") if holds(path)]


def fill(path, key_id):
    """Adds 240 MB, a tenth of it hers, as a release did that left pruned text in the file."""
    rows = (
        (f"old{it}", 1e9 + it, "10.1.1.1", "other", os.urandom(5000).hex())
        if it % 10
        else (f"old{it}", 1e9 + it, "10.7.7.7", key_id, "A confession. " * (it % 1400))
        for it in range(24_000)
    )
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA secure_delete = OFF")
        with database:
            database.executemany(INSERT, rows)
            database.execute("DELETE FROM prompts WHERE timestamp < 1e9 + 1000")
            database.execute("UPDATE alembic_version SET version_num = '0003'")
        database.execute("PRAGMA user_version = 0")


def test_a_large_file_is_erased_under_traffic(make_server, engine):
    server = make_server(engine, workers=2, start=False)
    admin, ann = Admin(server), server.add_key(name="ann")
    keys = json.loads(server.cli("token", "list", "--format", "json").stdout)
    fill(server.database_path, next(it["id"] for it in keys if it["name"] == "ann"))
    server.start()
    code = admin.call("POST", "/invites", {"uses": 1000})["code"]
    assert server.database_path.stat().st_size > 220e6
    row_of(server, generate(server, prompt="A confession.", key=ann))
    done = threading.Event()

    def chat():
        statuses = []
        while not done.wait(0.1):
            statuses.append(generate(server).status)
        return statuses

    def join_and_revoke():
        rounds = 0
        while not done.wait(0.1):
            joined = server.post("/api/join", {"code": code, "name": f"member {rounds}"})
            assert joined.ok, joined.text
            admin.call("DELETE", f"/tokens/{joined.json()['id']}")
            rounds += 1
        return rounds

    chats, rounds = background(chat), background(join_and_revoke)
    try:
        said = server.cli("token", "erase", "ann", timeout=120).stderr
        write_ahead_log = os.path.getsize(f"{server.database_path}-wal")
    finally:
        done.set()

    assert "Erased 2301 rows" in said and write_ahead_log < 10e6
    assert set(chats.result(30)) == {200} and rounds.result(30) > 0
    assert files_with(server, b"confession") == files_with(server, b"10.7.7.7") == []
    server.rows(23_000 + 1 + len(chats.result()))


def test_what_came_without_a_key_is_erased_by_address_or_by_request(server, engine):
    key = server.add_key()
    first = generate(server, prompt="Her secret", ip="10.7.7.7")
    housemate = generate(server, prompt="His own", ip="10.7.7.7", key=key)
    single, kept = (generate(server, "chat", text, ip="10.8.8.8") for text in ("Oops", "Fine"))
    server.rows(4)

    assert "Erased 1 row " in server.cli("erase", "--address", " 10.7.7.7").stderr
    assert "Erased 1 row " in server.cli("erase", "--request", single.body["id"]).stderr

    stored = [row_of(server, it)["prompt"] for it in (first, single, housemate, kept)]
    assert stored[:3] == [None, None, "His own"] and "Fine" in stored[3]
    assert files_with(server, b"Her secret") == files_with(server, b"Oops") == []
    again = server.cli("erase", "--request", f"msg_{row_of(server, single)['request_id']}0")
    assert "Erased 0 rows" in again.stderr
    mistyped = server.cli("erase", "--request", "0123", check=False)
    assert (mistyped.returncode, "No row has that id" in mistyped.stderr) == (1, True)
    for flags in ([], ["--address", "10.0.0.0/8"]):
        refused = server.cli("erase", *flags, check=False)
        assert (refused.returncode, "address" in refused.stderr) == (1, True)


def test_a_request_that_is_running_is_erased_too(server, engine):
    admin, gate = Admin(server), engine.hold(after=2)
    running = background(generate, server, prompt="Her secret", ip="10.7.7.7")
    gate.wait()

    assert admin.call("POST", "/erase", {"address": "10.7.7.7"}) == {"rows": 0, "warning": None}
    erased_at = time.time()
    gate.release()

    row = row_of(server, running.result(10))
    assert (row["prompt"], row["ip"], row["timestamp"] < erased_at) == (None, "", True)
    wait_until(lambda: not files_with(server, b"Her secret"))
