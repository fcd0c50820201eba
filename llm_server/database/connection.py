"""Connections to SQLite or MySQL, and the thread that keeps them off the gevent hub."""

import logging
import os
import ssl
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa
from gevent.threadpool import ThreadPool
from sqlalchemy.dialects import mysql, sqlite

from llm_server.config.schema import MySQLSettings, Settings
from llm_server.errors import SetupError, Unavailable
from llm_server.generation import Json

P = ParamSpec("P")
T = TypeVar("T")

LOCK_WAIT_SECONDS = 2

# The pool logs a traceback for a dead connection that it then replaces. If the database stays
# away, the next `run` raises with the reason.
logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)


class DatabaseError(Unavailable):
    """`reason` is for the admin. Statements and their values are left out of it."""

    def __init__(self, cause: Exception) -> None:
        super().__init__("The database is not available. Try again shortly.", retry_after=5)
        self.reason = str(getattr(cause, "orig", None) or cause)[:300]
        self.blames_data = isinstance(cause, sa.exc.DataError | sa.exc.IntegrityError)
        self.is_full = "is full" in self.reason  # SQLite says so of its disk, and MySQL of a table.


class Database:
    def __init__(self, settings: Settings) -> None:
        if server := settings.mysql:
            self.name = f"MySQL database {server.database} on {server.host}:{server.port}"
            login = (server.username, server.password, server.host, server.port, server.database)
            url = sa.URL.create("mysql+pymysql", *login, {"charset": "utf8mb4"})
            self.engine = sa.create_engine(
                url,
                pool_pre_ping=True,
                isolation_level="READ COMMITTED",
                connect_args={
                    "connect_timeout": 3,
                    "read_timeout": 120,
                    "write_timeout": 120,
                    "ssl": _tls_of(server),
                },
            )
        else:
            self.name = f"database {settings.sqlite_path}"
            self.engine = _sqlite_engine(settings.sqlite_path)

    def run(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        try:
            with self.engine.begin() as connection:
                return work(connection, *args, **kwargs)
        except (sa.exc.SQLAlchemyError, OSError) as error:
            raise DatabaseError(error) from None

    def close(self) -> None:
        self.engine.dispose()


class DatabaseThread:
    """A Database on a real thread of its own: SQLite waiting for a lock would freeze the hub."""

    def __init__(self, settings: Settings) -> None:
        self._database = Database(settings)
        # One thread that never retires, because gevent ties MySQL's socket to its thread.
        self._pool = ThreadPool(1, idle_task_timeout=-1)

    def run(
        self, work: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def attempt() -> T | Exception:
            try:
                return self._database.run(work, *args, **kwargs)
            except Exception as error:  # the pool would print a traceback for it
                return error

        result = self._pool.apply(attempt)
        if isinstance(result, Exception):
            raise result
        return result


def _tls_of(server: MySQLSettings) -> ssl.SSLContext | None:
    """With None, PyMySQL uses TLS if the server offers it, and verifies nothing."""
    mode = server.tls or ("verified" if server.tls_ca else "preferred")
    if mode == "preferred":
        return None
    try:
        context = ssl.create_default_context(cafile=server.tls_ca)
    except OSError as error:
        raise SetupError(f"Cannot read mysql.tls_ca, {server.tls_ca}: {error.strerror}.") from None
    # Python 3.13 would refuse the certificates that MySQL makes for itself.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if mode == "required":
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _sqlite_engine(path: Path) -> sa.Engine:
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        connect_args={"timeout": LOCK_WAIT_SECONDS},
        paramstyle="named",  # As with PyMySQL, a compiled statement then takes rows as dicts.
    )

    @sa.event.listens_for(engine, "do_connect")
    def create_privately(*_: object) -> None:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))

    @sa.event.listens_for(engine, "connect")
    def overwrite_what_is_deleted(connection: Any, _: object) -> None:
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute("PRAGMA journal_size_limit = 4194304")  # A burst leaves no large WAL.

    return engine


def newer(_: Any, new: Any) -> Any:
    return new


def greater(old: Any, new: Any) -> Any:
    return sa.case((new > old, new), else_=old)


def upsert(
    connection: sa.Connection,
    table: sa.Table,
    rows: Sequence[Json],
    merge: Callable[[Any, Any], Any],
) -> None:
    """Inserts rows. Where one exists, each other column becomes `merge(old, new)`."""
    if rows:
        connection.exec_driver_sql(_upsert_of(connection.dialect, table, merge), list(rows))


@lru_cache(maxsize=64)
def _upsert_of(dialect: sa.Dialect, table: sa.Table, merge: Callable[[Any, Any], Any]) -> str:
    """SQLAlchemy would compile such a statement anew each time, which takes a millisecond."""
    columns = [column for column in table.c if not column.primary_key]
    statement: sa.Insert
    if dialect.name == "mysql":
        into_mysql = mysql.insert(table)
        statement = into_mysql.on_duplicate_key_update(
            {column.name: merge(column, into_mysql.inserted[column.name]) for column in columns}
        )
    else:
        into_sqlite = sqlite.insert(table)
        statement = into_sqlite.on_conflict_do_update(
            index_elements=list(table.primary_key),
            set_={c.name: merge(c, into_sqlite.excluded[c.name]) for c in columns},
        )
    return str(statement.compile(dialect=dialect))
