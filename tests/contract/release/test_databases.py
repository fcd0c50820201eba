"""The database and journal that a killed release left behind open whole.

`scripts/pinning/databases.py` says what is in them. Commands run only once a server has started,
since that is what migrates a database.
"""

import contextlib
import json
import re
import shutil
import time
from collections import Counter, defaultdict
from operator import itemgetter

import pytest

from tests.contract.release.pinned import releases
from tests.support.clients import generate
from tests.support.engine import Engine
from tests.support.lending import Lender
from tests.support.server import Server
from tests.support.waiting import wait_until

DAY = 24 * 3600
COUNTS = ("requests", "prompt_tokens", "response_tokens")

# The first release had no tiers, invites, blocks, rotation, erasure, lenders or paid APIs. It comes
# last, so that the others have the same place in both lists and pytest reuses their servers.
FIRST = [it for it in releases("databases") if it.id == "1552936"]
LATER = [it for it in releases("databases") if it not in FIRST]
after_the_first = pytest.mark.parametrize("release", LATER, indirect=True)


class Left:
    """What a release left in one kind of database, and what it made of that itself."""

    def __init__(self, folder, mariadb):
        self.folder, self.mariadb = folder, mariadb
        expected = json.loads((folder / "expected.json").read_bytes())
        self.secrets, self.keys = expected["secrets"], expected["keys"]
        self.usage, self.rows = expected["usage"], expected["rows"]
        self.expected = expected

    @contextlib.contextmanager
    def restored(self):
        """A server that is not started yet, on a copy."""
        mysql = self.mariadb and self.mariadb.new_database()
        tiers, paid = self.expected.get("tiers"), self.expected.get("paid")
        with contextlib.ExitStack() as stack:
            engine = stack.enter_context(Engine())
            cluster = [
                engine,
                engine.entry(name="spare"),
                *([engine.entry(**paid)] if paid else []),
            ]
            server = stack.enter_context(Server(*cluster, tiers=tiers, mysql=mysql))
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


@pytest.fixture(scope="module", params=LATER + FIRST)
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
        yield (
            server,
            {
                "rows": server.sql("SELECT * FROM prompts ORDER BY timestamp"),
                "keys": listed(server, "token", "list"),
                "members": listed(server, "member", "list"),
                "invites": listed(server, "invite", "list"),
                "usage": listed(server, "usage"),
                "usage_by": {
                    group: listed(server, "usage", "--by", group)
                    for group in left.expected.get("usage_by", ())
                },
                "backends": backends(server, left),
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


def listed(server, *command):
    return json.loads(server.cli(*command, "--format", "json").stdout)


def backends(server, left):
    found = server.get("/admin/api/backends", key=left.secrets["admin"]).json()["backends"]
    return {it["name"]: it for it in found}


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

    assert len(stored & journaled) == 1
    assert len(journaled - stored) >= 3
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
    for row in listed(server, "usage", *by):
        totals[row[groups[0]]].update({name: row[name] for name in COUNTS})
    return totals


@pytest.mark.parametrize("release", FIRST, indirect=True)
def test_usage_by_address_and_backend_adds_up_with_pruned_rows_and_a_repeated_migration(left):
    with left.restored() as server:
        stored = server.sql("SELECT * FROM prompts WHERE charged = 1 ORDER BY id")
        server.sql(f"DELETE FROM prompts WHERE id = {stored[0]['id']}")
        shutil.rmtree(server.data_dir / "journal")  # Only what the migration counts is wanted.

        server.start()
        by_key, by_address = sums(server, "key"), sums(server, "address")
        server.stop()
        server.sql("UPDATE alembic_version SET version_num = '0001'")  # as if it was cut short
        server.start()

        assert sums(server, "key", "address", "backend", "tier") == by_key
        assert sums(server, "address") == by_address
    requests = {address: totals["requests"] for address, totals in by_address.items()}
    assert requests == Counter(["", *(row["ip"] for row in stored[1:])])


def test_keys_keep_their_limits_and_uses(left, found):
    assert_same(found["keys"], left.keys, but=["tokens_today"])


def test_each_key_has_become_a_member_of_its_own(found):
    shared = itemgetter("id", "name", "state", "tier", "uses", "max_uses", "daily_tokens")

    assert list(map(shared, found["members"])) == list(map(shared, found["keys"]))


def test_a_drained_backend_stays_drained(found):
    assert [found["backends"][it]["state"] for it in ("backend-1", "spare")] == ["up", "drained"]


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


@after_the_first
def test_usage_keeps_its_tiers_users_addresses_backends_and_lenders(left, found):
    for group, expected in left.expected["usage_by"].items():
        # A backend without a name went by its URL.
        named = [
            it for it in expected if group == "backend" and not re.match("http|lent:", it[group])
        ]
        assert_same(found["usage_by"][group], expected, but=["backend"])
        assert all(it[group] in [row[group] for row in found["usage_by"][group]] for it in named)


@after_the_first
def test_a_key_stays_in_its_tier(left, server):
    member, guest = (generate(server, "chat", key=left.secrets[it]) for it in ("member", "guest"))

    assert (member.status, guest.status) == (200, 403)
    assert "only other-model" in guest.error


@after_the_first
def test_a_rotated_key_works_and_its_old_secret_is_refused_as_revoked(left, server):
    new, old = (generate(server, "chat", key=left.secrets[it]) for it in ("rotated", "retired"))

    assert (new.status, old.status) == (200, 401)
    assert "revoked" in old.error
    assert server.row_of(new)["token"] == id_of(left, "rotated")


def id_of(left, name):
    return next(key["id"] for key in left.keys if key["name"] == name)


def join(server, left, invite):
    return server.post("/api/join", {"code": left.secrets[invite], "name": "newcomer"})


@after_the_first
def test_invites_keep_their_tiers_uses_and_expiries(left, found):
    assert_same(found["invites"], left.expected["invites"])


@after_the_first
@pytest.mark.parametrize(
    ("invite", "code"), [("used-invite", "spent_invite"), ("revoked-invite", "revoked_invite")]
)
def test_a_closed_invite_stays_closed(left, server, invite, code):
    refused = join(server, left, invite)

    assert (refused.status_code, refused.json()["error"]["code"]) == (403, code)


@after_the_first
def test_an_open_invite_gives_one_key_of_its_tier(left, server):
    joined, again = (join(server, left, "open-invite") for _ in range(2))

    assert (joined.ok, again.status_code) == (True, 403)
    usage = server.get("/api/usage", key=joined.json()["key"]).json()
    assert usage["key"]["tier"] == "member"


@after_the_first
def test_blocks_hold(left, server):
    def status(address):
        return generate(server, "chat", key=left.secrets["admin"], ip=address).status

    assert [status(it) for it in ("203.0.113.7", "2001:db8::7", "198.51.100.7")] == [403, 403, 200]
    assert_same(listed(server, "block", "list"), left.expected["blocks"])


@after_the_first
def test_erased_rows_stay_erased_and_so_does_one_that_waited_in_the_journal(left, found):
    erased = id_of(left, "erased")
    (late,) = [row for row in journal_rows(left.folder) if row["token"] == erased]
    rows = [row for row in found["rows"] if row["token"] == erased]

    assert "Forget me" in late["prompt"]
    assert len(rows) == 2
    personal = ("prompt", "response", "parameters", "headers", "ip", "end_user")
    assert not [row[name] for row in rows for name in personal if row[name]]


@after_the_first
def test_a_lender_lends_again_and_its_credit_goes_on(left, server, make_engine):
    key, home = left.secrets["lender"], make_engine(model="lent-model")
    member = left.secrets["member"]

    with contextlib.closing(Lender(server.folder, server, key, home)):
        wait_until(lambda: "lent-model" in server.get("/v1/models", key=member).text, 30)
        server.row_of(generate(server, "chat", key=member, model="lent-model"))

    (credit,) = listed(server, "usage", "--by", "lender")
    assert (credit["lender_name"], credit["requests"]) == ("lender", 2)


def move_to_today(server, table):
    """As if the release had been stopped today. It edits the copy, in the release's own format."""
    wait_until(lambda: time.time() % DAY < DAY - 45, 50, "midnight to pass", interval=1)
    midnight = time.time() // DAY * DAY
    server.sql(f"UPDATE {table} SET day = '{time.strftime('%Y-%m-%d', time.gmtime(midnight))}'")
    for path in server.data_dir.glob("journal/*"):
        rows = [
            json.loads(line) | {"timestamp": midnight} for line in path.read_bytes().splitlines()
        ]
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def test_a_daily_budget_goes_on_from_where_it_was(left):
    key = left.secrets["daily"]
    with left.restored() as server:
        move_to_today(server, "daily_usage")
        recover(server)

        usage = server.get("/api/usage", key=key).json()
        last, refused = (generate(server, "chat", key=key) for _ in range(2))

    # Half of what is spent is in SQL, and half in the journal.
    assert (usage["used"]["tokens_today"], usage["remaining"]["tokens_today"]) == (30, 15)
    assert (last.status, refused.status) == (200, 429)
    assert "45 tokens a day" in refused.error


@after_the_first
def test_an_overflow_budget_goes_on_from_where_it_was(left):
    def ask(max_tokens):
        key = left.secrets["member"]
        return generate(server, "chat", key=key, model="paid-model", max_tokens=max_tokens)

    with left.restored() as server:
        move_to_today(server, "overflow_days")
        recover(server)

        # Of its 130 tokens 30 are spent, so a reply of 101 fits only into a fresh budget.
        assert "has spent its budget" in ask(101).error
        wait_until(lambda: backends(server, left)["paid"]["tokens_today"] == 30)
