"""A database server that goes away at an awkward moment."""

import sqlalchemy as sa

from llm_server.config.loading import ConfigSource
from llm_server.database.connection import Database


def test_a_connection_lost_just_after_a_commit_is_replaced_without_a_traceback(
    mariadb, mysql, cleanup, caplog
):
    database = Database(ConfigSource(flags={"mysql": mysql}).load())
    cleanup.callback(database.close)
    database.run(sa.Connection.exec_driver_sql, "CREATE TABLE notes (n INT)")
    lost = []

    @sa.event.listens_for(database.engine, "reset", once=True)
    def lose(connection, *_):
        lost.append(connection.thread_id())
        mariadb.sql(f"KILL {lost[0]}")

    database.run(sa.Connection.exec_driver_sql, "INSERT INTO notes VALUES (7)")

    note, connection = database.run(
        lambda it: it.exec_driver_sql("SELECT n, CONNECTION_ID() FROM notes").one()
    )
    assert (note, connection == lost[0], caplog.text) == (7, False, "")
