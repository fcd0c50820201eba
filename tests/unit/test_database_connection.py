"""A database server that goes away at an awkward moment."""

import pytest
import sqlalchemy as sa


@pytest.mark.parametrize("storage", ["mariadb"], indirect=True)
def test_a_connection_lost_just_after_a_commit_is_replaced_without_a_traceback(
    mariadb, database, sql, caplog
):
    sql("CREATE TABLE notes (n INT)")
    lost = []

    @sa.event.listens_for(database.engine, "reset", once=True)
    def lose(connection, *_):
        lost.append(connection.thread_id())
        mariadb.sql(f"KILL {lost[0]}")

    sql("INSERT INTO notes VALUES (7)")

    [(note, connection)] = sql("SELECT n, CONNECTION_ID() FROM notes")
    assert (note, connection == lost[0], caplog.text) == (7, False, "")
