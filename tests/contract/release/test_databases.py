"""The database and journal that a killed release left behind open whole.

`scripts/pinning/databases.py` says what is in them.
"""

import contextlib
import json
import shutil
import time
from collections import Counter, defaultdict

import pytest

from tests.contract.release.pinned import releases
from tests.support.clients import generate
from tests.support.engine import Engine
from tests.support.server import Server
from tests.support.waiting import wait_until

DAY = 24 * 3600
COUNTS = ("requests", "prompt_tokens", "response_tokens")


class Left:
    """What a release left in one kind of database, and what it made of that itself."""

    def __init__(self, folder, mariadb):
        self.folder, self.mariadb = folder, mariadb
        expected = json.loads((folder / "expected.json").read_bytes())
        self.secrets, self.keys = expected["secrets"], expected["keys"]
        self.usage, self.rows = expected["usage"], expected["rows"]

    @contextlib.contextmanager
    def restored(self):
        """A server that is not started yet, on a copy."""
        mysql = self.mariadb and self.mariadb.new_database()
        with Engine() as engine, Server(engine, engine.entry(name="spare"), mysql=mysql) as server:
            engine.reply("Hello", usage=(10, 5))
            shutil.copytree(self.folder / "journal", server.data_dir / "journal")
            if mysql:
                dump = (self.folder / "dump.sql").read_text(encoding="utf-8")
                with self.mariadb.connect(mysql["database"]) as connection:
                    for statement in filter(str.strip, dump.split(";\n")):
                        connection.cursor().execute(statement)
            else:
                shutil.copyfile(self.folder / "llm-server.db", server.database_path)
            yield server


@pytest.fixture(scope="module", params=releases("databases"))
def release(request):
    return request.param


@pytest.fixture(scope="module", params=["sqlite", "mariadb"])
def left(request, release):
    mariadb = request.getfixturevalue("mariadb") if request.param == "mariadb" else None
    return Left(release / "databases" / request.param, mariadb)


@pytest.fixture(scope="module")
def opened(left):
    """The server, and what it held before any test had used it."""
    with left.restored() as server:
        recover(server)
        admin = left.secrets["admin"]
        yield (
            server,
            {
                "rows": server.sql("SELECT * FROM prompts ORDER BY timestamp"),
                "keys": json.loads(server.cli("token", "list", "--format", "json").stdout),
                "usage": json.loads(server.cli("usage", "--format", "json").stdout),
                "backends": server.get("/admin/api/backends", key=admin).json()["backends"],
            },
        )


@pytest.fixture
def server(opened):
    return opened[0]


@pytest.fixture
def found(opened):
    return opened[1]


def recover(server):
    files = list(server.data_dir.glob("journal/*"))
    server.start()
    wait_until(lambda: not any(path.exists() for path in files), what="the journal to be written")


def journal_rows(folder):
    files = sorted(folder.glob("journal/*"))
    return [json.loads(line) for path in files for line in path.read_bytes().splitlines()]


def assert_same(found, expected, but=()):
    """Later releases may add columns."""
    names = [name for name in expected[0] if name not in but]
    found, expected = (
        [{name: it[name] for name in names} for it in of] for of in (found, expected)
    )
    assert found == expected


def test_the_journal_has_unwritten_rows_and_one_that_is_also_in_sql(left):
    with left.restored() as server:
        stored = {row["request_id"] for row in server.sql("SELECT request_id FROM prompts")}
    journaled = {row["request_id"] for row in journal_rows(left.folder)}

    assert (len(stored & journaled), len(journaled - stored)) == (1, 3)
    assert stored | journaled == {row["request_id"] for row in left.rows}


def test_no_key_is_stored_in_the_clear(left):
    files = [it for it in left.folder.rglob("*") if it.is_file() and it.name != "expected.json"]
    content = b"".join(path.read_bytes() for path in files)

    assert not [secret for secret in left.secrets.values() if secret.encode() in content]


def test_every_row_is_there_once_with_its_text(left, found):
    assert_same(found["rows"], left.rows, but=["id"])


def test_an_admin_reads_every_old_row(left, server):
    for row in left.rows:
        path = f"/admin/api/requests/{row['request_id']}"
        shown = server.get(path, key=left.secrets["admin"]).json()

        assert (shown["prompt"], shown["response"]) == (row["prompt"], row["response"])


def test_usage_counts_every_row_once(left, found):
    assert_same(found["usage"], left.usage)


def sums(server, *groups):
    by = [part for group in groups for part in ("--by", group)]
    totals = defaultdict(Counter)
    for row in json.loads(server.cli("usage", *by, "--format", "json").stdout):
        totals[row[groups[0]]].update({name: row[name] for name in COUNTS})
    return totals


def test_usage_by_address_and_backend_adds_up_with_pruned_rows_and_a_repeated_migration(left):
    with left.restored() as server:
        stored = server.sql("SELECT * FROM prompts WHERE charged = 1 ORDER BY id")
        server.sql(f"DELETE FROM prompts WHERE id = {stored[0]['id']}")

        by_key, by_address = sums(server, "key"), sums(server, "address")
        server.sql("UPDATE alembic_version SET version_num = '0001'")  # as if it was cut short

        assert sums(server, "key", "address", "backend", "tier") == by_key
        assert sums(server, "address") == by_address
    requests = {address: totals["requests"] for address, totals in by_address.items()}
    assert requests == Counter(["", *(row["ip"] for row in stored[1:])])


def test_keys_keep_their_limits_and_uses(left, found):
    assert_same(found["keys"], left.keys, but=["tokens_today"])


def test_a_drained_backend_stays_drained(found):
    assert [backend["state"] for backend in found["backends"]] == ["up", "drained"]


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("admin", 200, "Hello"),
        ("revoked", 401, "revoked"),
        ("expired", 401, "expired"),
        ("narrow", 403, "only other-model"),
    ],
)
def test_a_key_is_served_or_refused_as_it_was(left, server, name, status, words):
    result = generate(server, "chat", key=left.secrets[name])

    assert result.status == status
    assert words in result.shown


def test_only_the_admin_key_administers(left, server):
    def status(name):
        return server.get("/admin/api/tokens", key=left.secrets[name]).status_code

    assert (status("admin"), status("counted")) == (200, 401)


def test_a_quota_of_uses_goes_on_from_where_it_was(left, server):
    # Three of four are spent: one in SQL, one in the journal, and one in both.
    last, refused = (generate(server, "chat", key=left.secrets["counted"]) for _ in range(2))

    assert (last.status, refused.status) == (200, 403)
    assert refused.body["error"]["code"] == "insufficient_quota"


def move_to_today(server):
    """As if the release had been stopped today. It edits the copy, in the release's own format."""
    wait_until(lambda: time.time() % DAY < DAY - 45, 50, "midnight to pass", interval=1)
    midnight = time.time() // DAY * DAY
    server.sql(f"UPDATE daily_usage SET day = '{time.strftime('%Y-%m-%d', time.gmtime(midnight))}'")
    for path in server.data_dir.glob("journal/*"):
        rows = [
            json.loads(line) | {"timestamp": midnight} for line in path.read_bytes().splitlines()
        ]
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def test_a_daily_budget_goes_on_from_where_it_was(left):
    key = left.secrets["daily"]
    with left.restored() as server:
        move_to_today(server)
        recover(server)

        usage = server.get("/api/usage", key=key).json()
        last, refused = (generate(server, "chat", key=key) for _ in range(2))

    # Half of what is spent is in SQL, and half in the journal.
    assert (usage["used"]["tokens_today"], usage["remaining"]["tokens_today"]) == (30, 15)
    assert (last.status, refused.status) == (200, 429)
    assert "45 tokens a day" in refused.error
