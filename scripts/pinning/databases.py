"""Serves some requests on each kind of database, kills the server, and keeps what it left.

`expected.json` is what the release itself makes of those files. Run by pin_release.py.
"""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.support.clients import generate
from tests.support.engine import Engine, faults
from tests.support.server import Server
from tests.support.services import MariaDB, require
from tests.support.waiting import wait_until

# The tests know these by name. Each reply costs 10 + 5 tokens.
KEYS = {
    "admin": "--admin --priority 0 --no-moderation",
    "counted": "--max-uses 4 --priority 7 --rpm 50 --simultaneous 2 --expires 2999-01-01",
    "daily": "--daily-tokens 45",
    "narrow": "--models other-model",
    "revoked": "",
    "expired": "--expires 2020-01-01",
}
USAGE = (10, 5)
TEXT = 'Zoë\'s "llama" 🦙;\n\\ 100%'


def issue_keys(server: Server) -> dict[str, str]:
    """By the release's own command, but with a small number in place of the random part."""
    keys = {}
    for number, (name, flags) in enumerate(KEYS.items(), 1):
        program = f"import secrets; secrets.token_hex = lambda size: '{number:040}'; "
        program += "from llm_server.cli import main; main()"
        command = ["token", "add", "--config", server.config_path, "--name", name, *flags.split()]
        key = subprocess.check_output([sys.executable, "-c", program, *command], text=True)
        keys[name] = key.strip()
    return keys


@contextlib.contextmanager
def writes_blocked(server: Server, mariadb: MariaDB | None) -> Iterator[None]:
    if mariadb:
        connection = mariadb.connect(server.config["mysql"]["database"])
    else:
        connection = sqlite3.connect(server.database_path, timeout=10)
    with contextlib.closing(connection):
        connection.cursor().execute("LOCK TABLES prompts READ" if mariadb else "BEGIN IMMEDIATE")
        yield


def journal_of(server: Server) -> list[Path]:
    return sorted((server.data_dir / "journal").glob("*.jsonl"))


def serve_and_crash(server: Server, engine: Engine, mariadb: MariaDB | None, keys: dict) -> int:
    """Returns the number of requests."""
    statuses = []

    def ask(name: str, api: str, status: int = 200) -> None:
        prompt = f"Request {len(statuses)}: {TEXT}"
        statuses.append(generate(server, api, prompt, key=keys.get(name), ip="192.0.2.1").status)
        assert statuses[-1] == status, statuses

    def settle() -> None:
        server.rows(len(statuses))
        wait_until(lambda: not journal_of(server))

    engine.reply("Reply: ", TEXT, usage=USAGE)
    drain = {"json": {"drained": True}, "key": keys["admin"]}
    server.request("PATCH", "/admin/api/backends/spare", **drain).raise_for_status()
    ask("counted", "kobold")
    ask("daily", "chat-stream")
    ask("revoked", "completions")
    ask("nobody", "websocket", 101)
    ask("expired", "chat", 401)
    engine.fail(faults.Status(400), times=1)
    ask("admin", "chat", 400)
    server.cli("token", "revoke", "revoked")
    settle()

    with writes_blocked(server, mariadb):
        ask("counted", "chat")
        written = {path: path.read_bytes() for path in journal_of(server)}
    settle()
    with writes_blocked(server, mariadb):
        ask("counted", "kobold-sse")
        ask("daily", "completions-stream")
        ask("nobody", "kobold")
        server.kill()
    # As a crash between committing a file's rows and deleting the file leaves it.
    for path, content in written.items():
        path.write_bytes(content)
    return len(statuses)


def keep_database(server: Server, mariadb: MariaDB | None, folder: Path) -> None:
    if not mariadb:
        server.sql("PRAGMA wal_checkpoint(TRUNCATE)")
        shutil.copyfile(server.database_path, folder / "llm-server.db")
        return
    login = server.config["mysql"]
    command = [require("mariadb-dump"), "--no-defaults", "--compact", "--skip-extended-insert"]
    command += [f"--{key}={login[key]}" for key in ("host", "port", "password")]
    command += [f"--user={login['username']}", "--default-character-set=utf8mb4", login["database"]]
    (folder / "dump.sql").write_bytes(subprocess.check_output(command))


def pin(folder: Path, mariadb: MariaDB | None) -> None:
    mysql = mariadb and mariadb.new_database()
    with Engine() as engine, Server(engine, engine.entry(name="spare"), mysql=mysql) as server:
        keys = issue_keys(server)
        count = serve_and_crash(server.start(), engine, mariadb, keys)
        (folder / "journal").mkdir(parents=True)
        for path in journal_of(server):
            shutil.copyfile(path, folder / "journal" / path.name)
        keep_database(server, mariadb, folder)

        rows = server.start().rows(count)
        expected = {
            "secrets": keys,
            "keys": json.loads(server.cli("token", "list", "--format", "json").stdout),
            "usage": json.loads(server.cli("usage", "--format", "json").stdout),
            "rows": rows,
        }
    assert len({it["day"] for it in expected["usage"]}) == 1, "Midnight came between. Try again."
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    pin(Path(sys.argv[1], "sqlite"), None)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        service = MariaDB(Path(scratch))
        stack.callback(service.kill)
        pin(Path(sys.argv[1], "mariadb"), service.start())
