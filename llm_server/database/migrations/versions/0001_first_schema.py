"""The first schema. Tables that another program left under our names are adopted or set aside."""

import contextlib
from datetime import UTC, datetime
from itertools import count
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0001"
down_revision = None

_LONG_TEXT = sa.Text().with_variant(mysql.LONGTEXT(), "mysql")
_OPTIONS: dict[str, Any] = {"mysql_charset": "utf8mb4", "mysql_collate": "utf8mb4_bin"}
# Columns of older key tables, and ours that mean the same.
_ADOPTED = {
    "priority": "priority",
    "max_uses": "max_uses",
    "disabled": "revoked",
    "expire": "expires_at",
    "simultaneous_ip": "simultaneous",
    "openai_moderation_enabled": "moderated",
}


def upgrade() -> None:
    # MySQL cannot roll back a change of schema, so each step is safe to repeat after a crash.
    connection = op.get_bind()
    for table in _tables().sorted_tables:
        if _is_foreign(connection, table):
            _set_aside(connection, table)
        table.create(connection, checkfirst=True)
        for index in table.indexes:
            index.create(connection, checkfirst=True)
        if table.name == "token_auth" and sa.inspect(connection).has_table("token_auth_old"):
            _adopt_keys(connection, table)


def _is_foreign(connection: sa.Connection, table: sa.Table) -> bool:
    inspector = sa.inspect(connection)
    if not inspector.has_table(table.name):
        return False
    found = {column["name"] for column in inspector.get_columns(table.name)}
    if table.name in ("prompts", "token_auth"):  # later revisions add columns to these
        return not found >= set(table.c.keys())
    return found != set(table.c.keys())


def _set_aside(connection: sa.Connection, table: sa.Table) -> None:
    if connection.dialect.name == "sqlite":  # where an index's name is not its table's own
        for index in table.indexes:
            index.drop(connection, checkfirst=True)
    op.rename_table(table.name, _free_name(connection, f"{table.name}_old"))


def _free_name(connection: sa.Connection, name: str) -> str:
    taken = sa.inspect(connection).get_table_names()
    if name == "token_auth_old" and name in taken:  # the keys in use must be the ones adopted
        op.rename_table(name, _free_name(connection, "token_auth_older"))
        return name
    names = (f"{name}_{number}" if number > 1 else name for number in count(1))
    return next(candidate for candidate in names if candidate not in taken)


def _adopt_keys(connection: sa.Connection, table: sa.Table) -> None:
    old = connection.execute(sa.text("SELECT * FROM token_auth_old"))
    columns = set(old.keys())
    rows = old.mappings().all()
    if "token" not in columns:
        return
    known = set(connection.scalars(sa.select(table.c.token)))
    for row in rows:
        token = row["token"].decode() if isinstance(row["token"], bytes) else row["token"]
        if token and str(token) not in known:
            known.add(str(token))
            values = {new: _number(row.get(name)) for name, new in _ADOPTED.items()}
            given = {name: value for name, value in values.items() if value is not None}
            if "max_uses" in given:  # our count starts at zero
                given["max_uses"] = max(given["max_uses"] - (_number(row.get("uses")) or 0), 0)
            connection.execute(table.insert().values(token=str(token), **given))
    if columns <= {"token", "priority"}:  # nothing in it that the new table lacks
        op.drop_table("token_auth_old")


def _number(value: Any) -> int | None:
    if isinstance(value, str) and not value.isdecimal():
        with contextlib.suppress(ValueError):
            value = datetime.fromisoformat(value)
    if isinstance(value, datetime):
        value = value.replace(tzinfo=value.tzinfo or UTC).timestamp()
    try:
        return int(value)
    except (TypeError, ValueError):
        return None


def _tables() -> sa.MetaData:
    metadata = sa.MetaData()
    sa.Table(
        "prompts",
        metadata,
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("request_id", sa.String(32), nullable=False, unique=True),
        sa.Column("timestamp", sa.Double, nullable=False, index=True),
        sa.Column("ip", sa.String(64), nullable=False),
        sa.Column("token", sa.String(16)),
        sa.Column("api", sa.String(32), nullable=False),
        sa.Column("model", sa.String(255), nullable=False),
        sa.Column("outcome", sa.String(16), nullable=False),
        sa.Column("is_error", sa.Boolean, nullable=False),
        sa.Column("status", sa.Integer, nullable=False),
        sa.Column("backend_response_code", sa.Integer),
        sa.Column("charged", sa.Boolean, nullable=False),
        sa.Column("prompt_tokens", sa.Integer, nullable=False),
        sa.Column("response_tokens", sa.Integer, nullable=False),
        sa.Column("queue_time", sa.Double),
        sa.Column("first_token_time", sa.Double),
        sa.Column("gen_time", sa.Double),
        sa.Column("backend_url", sa.Text),
        sa.Column("request_url", sa.Text),
        sa.Column("error", sa.Text),
        sa.Column("headers", _LONG_TEXT),
        sa.Column("parameters", _LONG_TEXT),
        sa.Column("prompt", _LONG_TEXT),
        sa.Column("response", _LONG_TEXT),
        *(
            sa.Index(f"ix_prompts_{by}", by, "timestamp")
            for by in ("token", "ip", "model", "outcome")
        ),
        **_OPTIONS,
    )
    sa.Table(
        "token_auth",
        metadata,
        sa.Column("token", sa.String(700), primary_key=True),
        sa.Column("priority", sa.Integer, server_default="9999"),
        sa.Column("name", sa.String(255)),
        sa.Column("max_uses", sa.BigInteger),
        sa.Column("daily_tokens", sa.BigInteger),
        sa.Column("requests_per_minute", sa.Integer),
        sa.Column("simultaneous", sa.Integer),
        sa.Column("models", sa.Text),
        sa.Column("expires_at", sa.Double),
        sa.Column("moderated", sa.Boolean, server_default="1"),
        sa.Column("admin", sa.Boolean, server_default="0"),
        sa.Column("revoked", sa.Boolean, server_default="0"),
        sa.Column("created_at", sa.Double),
        **_OPTIONS,
    )
    sa.Table(
        "daily_usage",
        metadata,
        sa.Column("token", sa.String(16), primary_key=True),
        sa.Column("day", sa.String(10), primary_key=True, index=True),
        sa.Column("model", sa.String(255), primary_key=True),
        sa.Column("requests", sa.BigInteger, nullable=False),
        sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
        sa.Column("response_tokens", sa.BigInteger, nullable=False),
        **_OPTIONS,
    )
    sa.Table(
        "hourly_load",
        metadata,
        sa.Column("hour", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("requests", sa.BigInteger, nullable=False),
        sa.Column("response_tokens", sa.BigInteger, nullable=False),
        **_OPTIONS,
    )
    sa.Table(
        "visitors",
        metadata,
        sa.Column("client", sa.String(64), primary_key=True),
        sa.Column("last_seen", sa.Double, nullable=False, index=True),
        **_OPTIONS,
    )
    sa.Table(
        "drained_backends",
        metadata,
        sa.Column("backend", sa.String(700), primary_key=True),
        **_OPTIONS,
    )
    sa.Table(
        "admin_sessions",
        metadata,
        sa.Column("digest", sa.String(64), primary_key=True),
        sa.Column("token", sa.String(16), nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        **_OPTIONS,
    )
    return metadata
