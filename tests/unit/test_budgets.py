"""The tables of lending and overflow, on SQLite and MariaDB."""

import pytest

from llm_server.database.budgets import add_tokens, set_aside, taken_on
from llm_server.database.keys import KeyChanges, issue_key, load_keys
from llm_server.database.migrations import migrate
from tests.support.waiting import in_parallel
from tests.unit.test_migrations import differences

DAY, NEXT_DAY = "2030-01-01", "2030-01-02"


@pytest.mark.parametrize("was_cut_short", [False, True])
def test_keys_from_before_lending_may_not_lend(database, sql, was_cut_short):
    database.run(migrate)
    database.run(issue_key, KeyChanges(name="old"))
    sql("UPDATE alembic_version SET version_num = '0002'")
    sql("DROP TABLE overflow_days")
    if not was_cut_short:
        sql("ALTER TABLE token_auth DROP COLUMN lender")

    database.run(migrate)

    assert database.run(differences) == []
    assert [(it.name, it.lender) for it in database.run(load_keys).values()] == [("old", False)]


def test_many_at_once_set_aside_exactly_the_budget(database):
    database.run(migrate)

    grants = in_parallel(
        lambda _: database.run(set_aside, "paid", DAY, 350, range(20, 101)), range(8)
    )

    assert sorted(grants) == [0, 0, 0, 0, 50, 100, 100, 100]
    assert database.run(taken_on, DAY) == {"paid": 350}


def test_what_is_given_back_can_be_had_again_and_each_day_begins_anew(database):
    database.run(migrate)
    wanted = range(20, 101)
    database.run(set_aside, "paid", DAY, 100, wanted)

    database.run(add_tokens, "paid", DAY, -19)
    assert database.run(set_aside, "paid", DAY, 100, wanted) == 0
    database.run(add_tokens, "paid", DAY, -1)
    assert database.run(set_aside, "paid", DAY, 100, wanted) == 20
    assert database.run(set_aside, "paid", NEXT_DAY, 100, wanted) == 100
