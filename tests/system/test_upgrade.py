"""Only a starting server migrates. It keeps a copy, and names the changes that concern it."""

import contextlib
import shutil
import sqlite3

import pytest

from tests.support.processes import ROOT

RELEASED = ROOT / "tests/contract/release/53f3ed5/databases/sqlite/llm-server.db"


@pytest.fixture
def outdated(make_server, engine):
    def make(**config):
        server = make_server(engine, start=False, **config)
        server.data_dir.mkdir()
        shutil.copyfile(RELEASED, server.database_path)
        return server

    return make


def dump(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return sorted(database.iterdump())


def notes_of(server):
    return [line for line in server.log().splitlines() if "Since this upgrade" in line]


def test_a_command_leaves_an_old_database_to_the_server(outdated):
    server = outdated()
    before = dump(server.database_path)

    refused = server.cli("token", "list", check=False)

    assert (refused.returncode, "Restart the server" in refused.stderr) == (1, True)
    assert dump(server.database_path) == before

    server.start()
    [copy] = server.data_dir.glob("llm-server.db.before-*")
    assert (dump(copy), copy.stat().st_mode & 0o777) == (before, 0o600)
    assert server.cli("token", "list").returncode == 0

    [row] = server.sql("SELECT request_id FROM prompts WHERE prompt IS NOT NULL LIMIT 1")
    server.cli("erase", "--request", row["request_id"])
    assert not copy.exists(), "it holds what was erased"


def test_the_first_start_names_what_concerns_this_server(outdated):
    server = outdated(public_url="https://llm.example.org").start()

    notes = notes_of(server)

    for cure in ("`auth_required: false`", "--lent", "`share_prompt_cache: true`"):
        assert sum(cure in note for note in notes) == 1
    assert notes_of(server.restart()) == notes


def test_it_leaves_out_what_does_not(outdated):
    config = {"auth_required": True, "share_prompt_cache": True, "tiers": {"all": {"lent": True}}}

    assert notes_of(outdated(**config).start()) == []
