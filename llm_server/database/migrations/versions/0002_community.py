"""Tiers, invites, blocks, rotation and erasure, and usage by tier, backend, address and user."""

import calendar
import time
from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_OPTIONS: dict[str, Any] = {"mysql_charset": "utf8mb4", "mysql_collate": "utf8mb4_bin"}
_DAY = 86400
_COUNTS = ("requests", "prompt_tokens", "response_tokens")


def upgrade() -> None:
    # MySQL cannot roll back a change of schema, so each step is safe to repeat after a crash.
    connection = op.get_bind()
    for table, columns in _new_columns().items():
        present = {column["name"] for column in sa.inspect(connection).get_columns(table)}
        for column in columns:
            if column.name not in present:
                op.add_column(table, column)
    tables = _new_tables()
    for new in tables.sorted_tables:
        _make_way_for(connection, new)
        new.create(connection, checkfirst=True)
    _fill(connection, tables.tables["usage_detail"])


def _make_way_for(connection: sa.Connection, table: sa.Table) -> None:
    """Another program may have a table of that name in this database."""
    inspector = sa.inspect(connection)
    if inspector.has_table(table.name):
        columns = {column["name"] for column in inspector.get_columns(table.name)}
        if columns != set(table.c.keys()):
            op.rename_table(table.name, f"{table.name}_old")


def _fill(connection: sa.Connection, detail: sa.Table) -> None:
    """From the log, a day at a time. What was pruned from it stands with no address or backend."""
    connection.execute(detail.delete())
    days = connection.scalars(sa.text("SELECT DISTINCT day FROM daily_usage")).all()
    for day in days:
        if rows := _rows_of(connection, day):
            connection.execute(detail.insert(), rows)


def _rows_of(connection: sa.Connection, day: str) -> list[dict[str, Any]]:
    start = calendar.timegm(time.strptime(day, "%Y-%m-%d"))
    logged = sa.text(
        "SELECT token, model, ip, backend_url, COUNT(*), SUM(prompt_tokens), SUM(response_tokens) "
        "FROM prompts WHERE charged = 1 AND timestamp >= :start AND timestamp < :end "
        "GROUP BY token, model, ip, backend_url"
    )
    totals = sa.text(f"SELECT token, model, {', '.join(_COUNTS)} FROM daily_usage WHERE day = :day")
    sums: dict[tuple[str, str, str, str], list[int]] = defaultdict(lambda: [0, 0, 0])

    def add(group: tuple[str, str, str, str], counts: list[Any], sign: int = 1) -> None:
        sums[group] = [old + sign * int(new) for old, new in zip(sums[group], counts, strict=True)]

    for token, model, *counts in connection.execute(totals, {"day": day}).all():
        add((token, model, "", ""), counts)
    period = {"start": start, "end": start + _DAY}
    for token, model, ip, url, *counts in connection.execute(logged, period).all():
        add((token or "", model, ip, (url or "")[:255]), counts)
        add((token or "", model, "", ""), counts, -1)
    return [
        dict(
            zip(("token", "model", "address", "backend", *_COUNTS), (*group, *counts), strict=True)
        )
        | {"day": day, "tier": "" if group[0] else "anonymous", "end_user": ""}
        for group, counts in sums.items()
        if counts[0] > 0
    ]


def _new_columns() -> dict[str, list[sa.Column[Any]]]:
    return {
        "prompts": [sa.Column("end_user", sa.String(64))],
        "token_auth": [
            sa.Column("tier", sa.String(64)),
            sa.Column("priority_given", sa.Boolean),
            sa.Column("no_log", sa.Boolean),
            sa.Column("user_header", sa.String(64)),
            sa.Column("key_id", sa.String(16)),
            sa.Column("rotated_at", sa.Double),
        ],
    }


def _new_tables() -> sa.MetaData:
    metadata = sa.MetaData()
    sa.Table(
        "usage_detail",
        metadata,
        sa.Column("day", sa.String(10), primary_key=True),
        sa.Column("token", sa.String(16), primary_key=True),
        sa.Column("address", sa.String(64), primary_key=True),
        sa.Column("model", sa.String(255), primary_key=True),
        sa.Column("backend", sa.String(255), primary_key=True),
        sa.Column("tier", sa.String(64), primary_key=True),
        sa.Column("end_user", sa.String(64), primary_key=True),
        sa.Column("requests", sa.BigInteger, nullable=False),
        sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
        sa.Column("response_tokens", sa.BigInteger, nullable=False),
        **_OPTIONS,
    )
    sa.Table(
        "retired_keys",
        metadata,
        sa.Column("digest", sa.String(64), primary_key=True),
        sa.Column("key_id", sa.String(16), nullable=False),
        **_OPTIONS,
    )
    sa.Table(
        "erasures",
        metadata,
        sa.Column("token", sa.String(16), primary_key=True),
        sa.Column("erased_at", sa.Double, nullable=False),
        **_OPTIONS,
    )
    sa.Table(
        "invites",
        metadata,
        sa.Column("digest", sa.String(64), primary_key=True),
        sa.Column("tier", sa.String(64)),
        sa.Column("max_uses", sa.Integer, nullable=False),
        sa.Column("uses", sa.Integer, nullable=False),
        sa.Column("expires_at", sa.Double),
        sa.Column("revoked", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        **_OPTIONS,
    )
    sa.Table(
        "blocks",
        metadata,
        sa.Column("network", sa.String(64), primary_key=True),
        sa.Column("ends_at", sa.Double),
        sa.Column("created_at", sa.Double, nullable=False),
        **_OPTIONS,
    )
    sa.Table(
        "switches",
        metadata,
        sa.Column("name", sa.String(32), primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
        **_OPTIONS,
    )
    return metadata
