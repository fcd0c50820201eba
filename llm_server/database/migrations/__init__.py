"""Brings a database to today's schema. Any number of processes may try at once."""

import contextlib
import glob
import hashlib
import logging
import shutil
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from llm_server.config.schema import Settings
from llm_server.database.connection import Database, DatabaseError
from llm_server.database.erasure import rewrite_once
from llm_server.errors import SetupError

log = logging.getLogger(__name__)

_HERE = Path(__file__).parent
_TIMEOUT_SECONDS = 100


def latest_revision() -> str:
    return max(file.name.partition("_")[0] for file in (_HERE / "versions").glob("[0-9]*.py"))


def open_database(settings: Settings) -> Database:
    """Opens it for a command. An older database is left alone, since the server that is using it
    could not write to it after a migration."""
    with _opened(settings) as database:
        if not database.run(is_up_to_date) and database.run(_is_older):
            raise SetupError(
                f"The {database.name} is from an earlier release. Restart the server, which "
                "migrates it, and then run this again."
            )
        _migrate_and_rewrite(database)
    return database


def upgrade_database(settings: Settings) -> str | None:
    """Migrates it for a starting server, and returns the earlier revision, if there was one."""
    with _opened(settings) as database, contextlib.closing(database):
        return _migrate_and_rewrite(database)


def _migrate_and_rewrite(database: Database) -> str | None:
    if database.run(is_up_to_date):
        return None
    earlier = database.run(migrate)
    with contextlib.suppress(DatabaseError):  # the first erasure tries again
        database.run(rewrite_once)
    return earlier


def upgrade_copies(settings: Settings) -> list[Path]:
    path = settings.sqlite_path
    return sorted(path.parent.glob(f"{glob.escape(path.name)}.before-*"))


@contextlib.contextmanager
def _opened(settings: Settings) -> Iterator[Database]:
    database = Database(settings)
    try:
        yield database
    except DatabaseError as error:
        raise SetupError(f"Cannot open the {database.name}: {error.reason}") from None


def is_up_to_date(connection: sa.Connection) -> bool:
    return _revision(connection) == latest_revision()


def migrate(connection: sa.Connection) -> str | None:
    """Returns the revision that it has migrated from, if any."""
    if is_up_to_date(connection):
        return None
    with _locked(connection):
        earlier = _revision(connection) if _is_older(connection) else None
        if connection.dialect.name == "sqlite" and _is_older(connection):
            _keep_a_copy(Path(str(connection.engine.url.database)))
        _upgrade(connection)
    return earlier


@contextlib.contextmanager
def _locked(connection: sa.Connection) -> Iterator[None]:
    if connection.dialect.name == "sqlite":
        _use_write_ahead_log(connection)
        connection.exec_driver_sql("BEGIN IMMEDIATE")  # one at a time, and all or nothing
        yield
        return
    name = str(connection.engine.url.database).encode()  # may be too long for a lock's name
    lock = f"llm-server:{hashlib.md5(name, usedforsecurity=False).hexdigest()}"
    if not connection.scalar(sa.select(sa.func.get_lock(lock, _TIMEOUT_SECONDS))):
        raise TimeoutError("another node is still migrating it")
    try:
        yield
        connection.exec_driver_sql("COMMIT")  # the next node must see the new revision
    finally:
        connection.execute(sa.select(sa.func.release_lock(lock)))


def _is_older(connection: sa.Connection) -> bool:
    """Tells whether it has an earlier revision, or keys or rows from before there were
    revisions."""
    if revision := _revision(connection):
        return revision < latest_revision()
    tables = filter(sa.inspect(connection).has_table, ("token_auth", "prompts"))
    return any(connection.scalar(sa.text(f"SELECT 1 FROM {table} LIMIT 1")) for table in tables)


def _keep_a_copy(path: Path) -> None:
    copy = path.with_name(f"{path.name}.before-{latest_revision()}")
    size = sum(file.stat().st_size for file in (path, Path(f"{path}-wal")) if file.exists())
    if shutil.disk_usage(path.parent).free < 2 * size:  # the migration needs room too
        log.warning("Migrating the database without a copy: the disk has no room for one.")
        return
    copy.unlink(missing_ok=True)
    copy.touch(0o600)
    try:
        with contextlib.closing(sqlite3.connect(path)) as source:
            source.execute("VACUUM INTO ?", [str(copy)])
    except sqlite3.Error as error:
        copy.unlink()
        raise SetupError(f"Cannot copy {path} before migrating it: {error}.") from None
    log.info("Migrating the database. Its copy, %s, can be deleted once all is well.", copy)


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    return revision


def _use_write_ahead_log(connection: sa.Connection) -> None:
    """With this log, readers never wait for the writer. SQLite remembers the mode in the file."""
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
