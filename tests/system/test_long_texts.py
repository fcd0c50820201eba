"""A conversation is stored once, and every request can still be read whole."""

import json
import random
import re
import stat
import string

import pytest

from tests.support.clients import begin, generate, wait_until
from tests.support.fleet import Admin
from tests.support.processes import ROOT
from tests.support.strain import KIB, Memory

TOOLS = [{"type": "function", "function": {"name": f"tool{n}", "parameters": {}}} for n in range(9)]


def prose(seed, size):
    """Its first word can be searched for. It has characters of several widths."""
    letters = random.Random(seed).choices(string.ascii_lowercase + " é🦙\n", k=size * 7 // 8)
    return f"mark-{seed}-mark {''.join(letters)}"


def chat(turns, first=0, topic="a"):
    roles = ("user", "assistant")
    messages = [
        {"role": roles[n % 2], "content": prose(f"{topic}{n}", KIB)}
        for n in range(2 * first, 2 * turns + 1)
    ]
    return [{"role": "system", "content": prose("system", 8 * KIB)}, *messages]


class Log:
    def __init__(self, server):
        self.server, self.admin = server, Admin(server)

    def key(self, name):
        return self.admin.call("POST", "/tokens", {"name": name})["token"]

    def send(self, key, messages, **options):
        result = generate(self.server, "chat", key=key, messages=messages, tools=TOOLS, **options)
        assert result.status == 200, result.body
        return self.server.row_of(result)["request_id"]

    def whole(self, request_id):
        return json.loads(self.admin.call("GET", f"/requests/{request_id}")["prompt"])

    def pieces(self):
        texts = (row["text"] for row in self.server.sql("SELECT text FROM pieces"))
        return "".join(text for text in texts if isinstance(text, str))

    def size(self):
        tables = ("prompts", "pieces", "manifests")
        rows = [row for table in tables for row in self.server.sql(f"SELECT * FROM {table}")]
        return sum(len(str(value).encode()) for row in rows for value in row.values())


@pytest.fixture
def make_log(make_server, make_engine):
    return lambda **config: Log(make_server(make_engine(context=2_000_000), **config))


def test_a_long_chat_adds_only_its_new_end_whichever_worker_takes_it(make_log, storage):
    log = make_log(workers=2, **storage)
    key, workers = log.key("ann"), log.server.worker_pids()
    log.send(key, chat(200))
    wait_until(lambda: log.server.redis().keys("llm:shared:pieces:*"))

    for turn, first in enumerate((0, 0, 30, 31), 201):
        before = log.size()
        with log.server.only_worker(workers[turn % 2]):
            request_id = log.send(key, chat(turn, first))

        assert log.size() - before < 16 * KIB
        assert log.whole(request_id) == chat(turn, first)
    found = log.admin.call("GET", "/requests?words=mark-a7-mark")["requests"]
    assert len(found) == 3
    assert (
        chat(204)[-1]["content"][:100]
        in json.loads(log.server.rows(5)[-1]["prompt"])[-1]["content"]
    )


def test_a_story_that_drops_its_start_adds_only_its_end(make_log):
    log, story = make_log(), prose("story", 500 * KIB)
    memory, sizes = Memory(log.server), []

    for turn in range(4):
        prompt = "The cast. " + story[turn * 1501 :][: 350 * KIB]
        row = log.server.row_of(generate(log.server, prompt=prompt))
        sizes.append(log.size())

        assert log.admin.call("GET", f"/requests/{row['request_id']}")["prompt"] == prompt
    assert sizes[-1] - sizes[0] < 3 * 16 * KIB
    assert memory.growth < 50 << 20


def test_turns_that_wait_in_the_journal_are_small_and_survive_a_kill(make_log):
    log = make_log()
    key, journal = log.key("ann"), log.server.data_dir / "journal"
    log.server.sql("ALTER TABLE prompts RENAME TO elsewhere")
    sizes = []
    for turn in range(200, 204):
        assert generate(log.server, "chat", key=key, messages=chat(turn)).status == 200
        wait_until(
            lambda n=turn - 199: (
                sum(it.read_bytes().count(b"\n") for it in journal.glob("*.jsonl")) >= n
            )
        )
        sizes.append(sum(file.stat().st_size for file in journal.glob("*.jsonl")))

    log.server.kill()
    log.server.sql("ALTER TABLE elsewhere RENAME TO prompts")
    log.server.start()

    assert sizes[-1] - sizes[0] < 3 * 16 * KIB
    wholes = [log.whole(row["request_id"]) for row in log.server.rows(4)]
    assert wholes == [chat(turn) for turn in range(200, 204)]


def test_the_manuals_query_reads_a_long_prompt(make_log):
    log, manual = make_log(), (ROOT / "docs/database.md").read_text()
    query = re.search(r"```sql\n(.*?)```", manual, re.S)[1]

    (row,) = log.server.sql(query.replace("'ID'", "?"), [log.send(log.key("ann"), chat(20))])

    assert json.loads(*row.values()) == chat(20)


def test_erasing_leaves_no_piece_and_breaks_no_other_row(make_log, storage):
    log = make_log(**storage)
    ann, bob = log.key("ann"), log.key("bob")
    first, second = log.send(ann, chat(20)), log.send(ann, chat(20) + chat(9, topic="secret")[1:])
    bobs = log.send(bob, chat(20))
    assert log.pieces().count("mark-a7-mark") == 2

    log.server.cli("erase", "--request", second)
    assert "mark-secret7" not in log.pieces()
    assert log.whole(first) == chat(20)
    again = chat(20) + chat(9, topic="secret")[1:]
    assert log.whole(log.send(ann, again)) == again

    log.server.cli("token", "erase", "ann")
    assert log.whole(bobs) == chat(20)
    log.server.cli("token", "erase", "bob")
    assert (log.pieces(), log.server.sql("SELECT * FROM manifests")) == ("", [])


def test_text_whose_row_was_deleted_by_hand_can_still_be_erased(make_log):
    log = make_log()
    log.send(log.key("ann"), chat(20))
    log.server.sql("DELETE FROM prompts")

    log.server.cli("member", "erase", "ann")

    assert not log.server.sql("SELECT * FROM pieces")


def test_a_turn_that_runs_during_an_erasure_leaves_no_piece(make_server, make_engine):
    engine = make_engine(context=2_000_000)
    log = Log(make_server(engine))
    key = log.key("ann")
    log.send(key, chat(20))
    gate = engine.hold()
    running = begin(log.server, "chat", key=key, messages=chat(21))
    gate.wait()

    log.server.cli("token", "erase", "ann")
    gate.release()

    log.server.row_of(running.finish())
    assert log.pieces() == ""


def test_retention_takes_the_pieces_of_old_rows_only(make_log, storage):
    log = make_log(log_retention_days=30, **storage)
    key = log.key("ann")
    old, new = log.send(key, chat(40)), log.send(key, chat(41, first=20))

    log.server.sql(f"UPDATE prompts SET timestamp = 1000 WHERE request_id = '{old}'")

    wait_until(lambda: "mark-a7-mark" not in log.pieces(), 40, interval=0.2)
    assert log.whole(new) == chat(41, first=20)
    assert log.whole(log.send(key, chat(42))) == chat(42)


def test_a_server_is_restored_from_a_backup_made_while_it_ran(make_log, make_server, tmp_path):
    log, folder = make_log(title="Before the fire"), tmp_path / "backup"
    key = log.key("ann")
    request_id = log.send(key, chat(20))

    log.server.cli("backup", folder)
    log.server.stop()
    for file in log.server.data_dir.glob("llm-server.db*"):
        file.unlink()
    log.server.config_path.write_bytes((folder / "config.yml").read_bytes())
    log.server.database_path.write_bytes((folder / "llm-server.db").read_bytes())
    log.server.start()

    assert {stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()} == {0o600}
    assert log.whole(request_id) == chat(20)
    assert log.server.get("/api/usage", key=key).ok
    assert "Before the fire" in log.server.get("/").text
    refused = log.server.cli("backup", log.server.folder, check=False)
    assert "is no backup" in refused.stderr


def test_on_mysql_a_backup_gives_the_dump_command(make_server, engine, mysql, tmp_path):
    said = make_server(engine, mysql=mysql, start=False).cli("backup", tmp_path / "copy").stdout

    assert "mariadb-dump --single-transaction" in said
    assert mysql["password"] not in said
    assert (tmp_path / "copy" / "config.yml").exists()
