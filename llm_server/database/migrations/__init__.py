"""Brings a database to today's schema. Any number of processes may try at once."""

import hashlib
import time
from pathlib import Path

import sqlalchemy as sa

from llm_server.config.schema import Settings
from llm_server.database.connection import Database, DatabaseError
from llm_server.errors import SetupError

_HERE = Path(__file__).parent
_PATIENCE_SECONDS = 100


def latest_revision() -> str:
    return max(file.name.partition("_")[0] for file in (_HERE / "versions").glob("[0-9]*.py"))


def open_database(settings: Settings) -> Database:
    database = Database(settings)
    try:
        database.run(migrate)
    except DatabaseError as error:
        raise SetupError(f"Cannot open the {database.name}: {error.reason}") from None
    return database


def is_up_to_date(connection: sa.Connection) -> bool:
    return _revision(connection) == latest_revision()


def migrate(connection: sa.Connection) -> None:
    if is_up_to_date(connection):
        return
    if connection.dialect.name == "mysql":
        name = str(connection.engine.url.database).encode()  # may be too long for a lock's name
        lock = f"llm-server:{hashlib.md5(name, usedforsecurity=False).hexdigest()}"
        if not connection.scalar(sa.select(sa.func.get_lock(lock, _PATIENCE_SECONDS))):
            raise TimeoutError("another node is still migrating it")
        try:
            _upgrade(connection)
            connection.exec_driver_sql("COMMIT")  # the next node must see the new revision
        finally:
            connection.execute(sa.select(sa.func.release_lock(lock)))
    else:
        _use_write_ahead_log(connection)
        connection.exec_driver_sql("BEGIN IMMEDIATE")  # one at a time, and all or nothing
        _upgrade(connection)


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    return str(connection.scalar(sa.text("SELECT version_num FROM alembic_version")))


def _use_write_ahead_log(connection: sa.Connection) -> None:
    """So that readers never wait for the writer. SQLite remembers this in the file."""
    connection.exec_driver_sql("PRAGMA busy_timeout = 10000")
    for attempts_left in reversed(range(50)):
        try:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            return
        except sa.exc.OperationalError:  # two that switch at once fail without waiting
            if not attempts_left:
                raise
            time.sleep(0.1)


def _upgrade(connection: sa.Connection) -> None:
    # Imported only when there is work: it would add a fifth to every start.
    from alembic import command, config, util

    alembic_config = config.Config(attributes={"connection": connection})
    alembic_config.set_main_option("script_location", str(_HERE).replace("%", "%%"))
    try:
        command.upgrade(alembic_config, "head")
    except util.CommandError:
        raise SetupError("The database was made by a newer release of llm-server.") from None
