"""`llm-server token` and `llm-server usage`."""

import csv
import io
import json
import re
import sqlite3
import time
from datetime import datetime

import pytest

from llm_server.cli import main
from llm_server.commands.common import database_of
from llm_server.database.invites import join
from llm_server.database.request_log import insert_rows
from llm_server.database.sessions import begin_session, session_key
from llm_server.database.usage import DAY, day_of
from tests.support.stored import make_row


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.yml"
    path.write_text("data_dir: .")
    return path


@pytest.fixture
def run(config, capsys):
    """Returns what the command printed, or the message with which it gave up."""

    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main([*arguments, "--config", str(config)])
        printed = capsys.readouterr().out
        return end.value.code or printed

    return run


@pytest.fixture
def keys(run):
    return lambda: json.loads(run("token", "list", "--format", "json"))


def test_add_prints_only_the_key(run, keys):
    assert re.fullmatch(r"sk-llm-[0-9a-f]{40}\n", run("token", "add"))
    (key,) = keys()
    assert (key["priority"], key["moderated"], key["admin"]) == (100, True, False)


def test_a_doubtful_limit_or_an_empty_edit_is_refused(run, keys):
    assert "no thousands mark" in run("token", "add", "--daily-tokens", "200.000")
    assert "Nothing to change" in run("token", "edit", "ann")
    assert keys() == []


def test_every_option_is_kept_until_it_is_edited(run, keys):
    limits = "--max-uses 5 --daily-tokens 6 --rpm 7 --simultaneous 8 --priority 0"
    others = "--name Zoë --models a/b,c --expires 2100-01-31 --no-moderation --admin"
    run("token", "add", *limits.split(), *others.split(), "--no-log", "--user-header", "X-User")
    (before,) = keys()

    run("token", "edit", before["id"], "--rpm", "none", "--expires", "never", "--no-admin")

    assert list(before.values())[1:] == [
        *("Zoë", "active", 0, 0, 5, 0, 6, 7, 8),
        *("a/b,c", "2100-01-31T00:00:00+00:00", False, True),
        *(None, True, "X-User", False, None, before["id"], "", False),
    ]
    assert keys() == [before | {"requests_per_minute": None, "expires_at": None, "admin": False}]


def test_an_expiry_may_be_a_span(run, keys):
    run("token", "add", "--expires", "30d")

    left = datetime.fromisoformat(keys()[0]["expires_at"]).timestamp() - time.time()
    assert round(left / DAY) == 30


def test_a_key_is_found_by_id_name_or_itself_but_never_by_a_guess(run, keys):
    secrets = [run("token", "add", "--name", name).strip() for name in "abcdd"]

    for reference in (keys()[0]["id"], "b", secrets[2]):
        run("token", "revoke", reference)

    ids = ", ".join(key["id"] for key in keys() if key["name"] == "d")
    assert run("token", "revoke", "d") == f"2 keys have that name. Use the id: {ids}."
    assert run("token", "revoke", "e") == "No key has that id or name."
    assert [key["state"] for key in keys()] == ["revoked"] * 3 + ["active"] * 2


@pytest.mark.parametrize(
    "option", ["--max-uses=-1", "--daily-tokens=lots", "--priority=-1", "--expires=1/2/2030"]
)
def test_a_wrong_value_is_named_and_issues_no_key(run, keys, option):
    assert run("token", "add", option).startswith(option.split("=")[0] + ":")
    assert keys() == []


@pytest.mark.parametrize(
    ("column", "typed", "field", "read"),
    [
        ("admin", "false", "admin", False),
        ("admin", "yes", "admin", True),
        ("moderated", "no", "moderated", False),
        ("revoked", "false", "state", "active"),
        ("priority", "high", "priority", 9999),
        ("max_uses", "", "max_uses", None),
        ("max_uses", "1,000", "max_uses", 0),
        ("expires_at", "2020-01-31", "state", "expired"),
        ("expires_at", "2100-01-31 12:00:00", "state", "active"),
        ("expires_at", "31/01/2100", "state", "expired"),
        ("expires_at", 1577836800000, "state", "expired"),
        ("expires_at", "", "state", "active"),
    ],
)
def test_a_value_typed_by_hand_never_grants_more_than_was_meant(
    keys, tmp_path, column, typed, field, read
):
    keys()
    with sqlite3.connect(tmp_path / "llm-server.db") as sql:
        sql.execute(f"INSERT INTO token_auth (token, {column}) VALUES ('plain', ?)", [typed])

    assert keys()[0][field] == read


@pytest.fixture
def used(run, keys, config):
    run("token", "add", "--name", '=SUM(1,"2")')
    key_id, now = keys()[0]["id"], time.time()
    rows = [
        make_row(token=key_id, model="a", timestamp=now - 3 * DAY),
        make_row(token=key_id, model="a", timestamp=now),
        make_row(token=key_id, model="a", timestamp=now),
        make_row(token=key_id, model="a", timestamp=now, charged=False),
        make_row(model="b", timestamp=now),
    ]
    database_of(config).run(insert_rows, rows)
    return key_id, day_of(now - 3 * DAY), day_of(now)


def test_usage_is_shown_by_key_model_and_day(run, used):
    key_id, earlier, today = used

    rows = json.loads(run("usage", "--format", "json"))

    assert [(row["key"], row["model"], row["day"], row["requests"]) for row in rows] == [
        ("", "b", today, 1),
        (key_id, "a", earlier, 1),
        (key_id, "a", today, 2),
    ]


def test_usage_can_be_summed_and_kept_to_recent_days(run, used):
    assert run("usage", "--by", "model", "--days", "2").splitlines() == [
        "model  requests  prompt_tokens  response_tokens  charged_tokens",
        "a      2         20             4                24",
        "b      1         10             2                12",
    ]


def test_text_stays_text_in_a_spreadsheet(run, used):
    rows = list(csv.DictReader(io.StringIO(run("usage", "--by", "key", "--format", "csv"))))

    assert [(row["name"], row["requests"]) for row in rows] == [
        ('\'=SUM(1,"2")', "3"),
        ("(no key)", "1"),
    ]


@pytest.mark.parametrize("name", ["007", "123456789e12", "+1", "@a", "-"])
def test_a_name_or_id_that_looks_like_a_number_stays_text_too(run, name):
    run("token", "add", f"--name={name}")

    (row,) = csv.DictReader(io.StringIO(run("token", "list", "--format", "csv")))
    assert (row["name"], row["priority"]) == (f"'{name}", "100")


def test_a_time_beyond_the_calendar_can_be_listed(run):
    run("block", "add", "203.0.113.7", "--for", "9999-12-31T23:59:59-05:00")

    assert "9999-12-31T23:59:59" in run("block", "list")


@pytest.mark.parametrize(
    ("taken", "given_back"),
    [("--no-admin", "--admin"), ("--expires=2020-01-31", "--expires=never")],
)
def test_giving_an_admin_its_rights_back_restores_no_sign_in(run, keys, config, taken, given_back):
    run("token", "add", "--name", "ann", "--admin")
    database = database_of(config)
    cookie = database.run(begin_session, keys()[0]["id"])
    run("token", "edit", "ann", "--rpm", "5")
    assert database.run(session_key, cookie)

    run("token", "edit", "ann", taken)
    run("token", "edit", "ann", given_back)

    assert not database.run(session_key, cookie)


def test_a_revoked_key_stays_so_when_rotated_until_it_is_restored(run, keys):
    run("token", "add", "--name", "ann")
    states = []
    for command in ("revoke", "rotate", "restore"):
        run("token", command, "ann")
        states.append(keys()[0]["state"])

    assert states == ["revoked", "revoked", "active"]


def test_a_names_case_counts_only_where_it_tells_keys_apart(run, keys):
    for name in ("Zoë", "ann", "Ann"):
        run("token", "add", "--name", name)

    run("token", "revoke", "ZOË")
    run("token", "revoke", "Ann")

    assert run("token", "revoke", "ANN").startswith("2 keys have that name.")
    assert [key["state"] for key in keys()] == ["revoked", "active", "revoked"]


def test_a_newcomer_gets_no_name_that_stands_for_someone_else(run, keys, config):
    run("token", "add")
    code = run("invite", "add", "--uses", "3").strip()

    for name in (keys()[0]["id"], "none", "(no key)"):
        assert database_of(config).run(join, code, name)[1].name == f"{name}-2"


def test_a_block_that_would_be_over_already_is_refused(run):
    assert "already have ended" in run("block", "add", "203.0.113.7", "--for", "2020-01-31")
