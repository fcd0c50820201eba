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

from tests.support.clients import begin, generate
from tests.support.engine import Engine, faults
from tests.support.lending import Lender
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
    "member": "--tier member --rpm 40 --user-header X-User",
    "guest": "--tier guest --no-log",
    "rotated": "--max-uses 9",
    "erased": "--user-header X-User",
    "lender": "--lender --models lent-model",
}
INVITES = ("used-invite", "open-invite", "revoked-invite")
# These say all that the tests rely on, since a later release may have other defaults.
TIERS = {
    "member": {
        "priority": 50,
        "daily_tokens": 5000,
        "requests_per_minute": 20,
        "lent": True,
        "overflow": True,
    },
    "guest": {"priority": 200, "models": ["other-model"]},
}
PAID = {"name": "paid", "serve_as": "paid-model", "overflow_after": 0, "overflow_daily_tokens": 130}
GROUPS = ("tier", "user", "address", "backend", "lender")
USAGE = (10, 5)
TEXT = 'Zoë\'s "llama" 🦙;\n\\ 100%'


def issue(server: Server, secrets: dict[str, str], name: str, command: str) -> None:
    """By the release's own command, but with a small number in place of the random part."""
    program = f"import secrets; secrets.token_hex = lambda n: '{len(secrets) + 1}'.zfill(2 * n); "
    program += "from llm_server.cli import main; main()"
    arguments = [sys.executable, "-c", program, *command.split(), "--config", server.config_path]
    secrets[name] = subprocess.check_output(arguments, text=True).strip()


def listed(server: Server, *command: str) -> list[dict]:
    return json.loads(server.cli(*command, "--format", "json").stdout)


def invite_and_block(server: Server, secrets: dict[str, str]) -> None:
    for name in INVITES:
        issue(server, secrets, name, "invite add --tier member --expires 2999-01-01")
    server.post("/api/join", {"code": secrets["used-invite"], "name": "Zoë"}).raise_for_status()
    server.cli("invite", "revoke", secrets["revoked-invite"])
    server.cli("block", "add", "203.0.113.0/24")
    server.cli("block", "add", "2001:db8::/64", "--for", "2999-01-01")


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

    def ask(name: str, api: str, status: int = 200, **more: object) -> None:
        prompt = f"Request {len(statuses)}: {TEXT}"
        result = generate(server, api, prompt, key=keys.get(name), ip="192.0.2.1", **more)
        statuses.append(result.status)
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

    user = {"headers": {"X-User": "ann"}}
    ask("member", "chat", model="paid-model", **user)
    ask("member", "chat", model="paid-model")
    with Engine(model="lent-model") as home:
        home.reply("Lent: ", TEXT, usage=USAGE)
        with contextlib.closing(Lender(server.folder, server, keys["lender"], home)):
            wait_until(
                lambda: "lent-model" in server.get("/v1/models", key=keys["member"]).text, 30
            )
            ask("member", "chat", model="lent-model")
    ask("rotated", "chat")
    keys["retired"] = keys["rotated"]
    issue(server, keys, "rotated", "token rotate rotated")
    ask("erased", "chat", **user)
    settle()

    with writes_blocked(server, mariadb):
        ask("counted", "chat")
        written = {path: path.read_bytes() for path in journal_of(server)}
    settle()

    # This request outlasts its key's erasure, so the journal has text that SQL must never get.
    gate = engine.hold()
    late = begin(server, "chat", "Forget me", key=keys["erased"], ip="192.0.2.1", **user)
    gate.wait()
    server.cli("token", "erase", "erased")
    with writes_blocked(server, mariadb):
        gate.release()
        statuses.append(late.finish().status)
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
    with (
        Engine() as engine,
        Server(
            engine, engine.entry(name="spare"), engine.entry(**PAID), tiers=TIERS, mysql=mysql
        ) as server,
    ):
        secrets: dict[str, str] = {}
        for name, flags in KEYS.items():
            issue(server, secrets, name, f"token add --name {name} {flags}")
        invite_and_block(server.start(), secrets)
        count = serve_and_crash(server, engine, mariadb, secrets)
        (folder / "journal").mkdir(parents=True)
        for path in journal_of(server):
            shutil.copyfile(path, folder / "journal" / path.name)
        keep_database(server, mariadb, folder)

        rows = server.start().rows(count)
        expected = {
            "secrets": secrets,
            "tiers": TIERS,
            "paid": PAID,
            "keys": listed(server, "token", "list"),
            "invites": listed(server, "invite", "list"),
            "blocks": listed(server, "block", "list"),
            "usage": listed(server, "usage"),
            "usage_by": {it: listed(server, "usage", "--by", it) for it in GROUPS},
            "rows": rows,
        }
    for key in expected["keys"]:
        del key["tokens_today"]  # It would be wrong tomorrow.
    assert len({it["day"] for it in expected["usage"]}) == 1, "Midnight came between. Try again."
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    pin(Path(sys.argv[1], "sqlite"), None)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        service = MariaDB(Path(scratch))
        stack.callback(service.kill)
        pin(Path(sys.argv[1], "mariadb"), service.start())
