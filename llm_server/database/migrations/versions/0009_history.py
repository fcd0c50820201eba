"""Figures by the hour and dated events. A drained backend is known by its address too."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_MYSQL: dict[str, Any] = {"mysql_charset": "utf8mb4", "mysql_collate": "utf8mb4_bin"}


def upgrade() -> None:
    metadata = sa.MetaData()
    sa.Table(
        "hourly_requests",
        metadata,
        sa.Column("hour", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("model", sa.String(255), primary_key=True),
        *(
            sa.Column(name, sa.Double, nullable=False)
            for name in (
                *("served", "refused", "failed", "cancelled", "timed_out", "queued"),
                *("slot_wait", "memory_wait", "load_wait", "backend_wait", "max_wait"),
            )
        ),
        **_MYSQL,
    )

    sa.Table(
        "hourly_backends",
        metadata,
        sa.Column("hour", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("backend", sa.String(255), primary_key=True),
        *(
            sa.Column(name, sa.Double, nullable=False)
            for name in (
                *("attempts", "failures", "busy_seconds", "tokens", "writing_seconds"),
                *("prompt_tokens", "cached_tokens", "max_memory"),
            )
        ),
        **_MYSQL,
    )

    events = sa.Table(
        "events",
        metadata,
        sa.Column("kind", sa.String(16), primary_key=True),
        sa.Column("subject", sa.String(255), primary_key=True),
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("timestamp", sa.Double, nullable=False, index=True),
        sa.Column("state", sa.String(64), nullable=False),
        sa.Column("text", sa.Text, nullable=False),
        **_MYSQL,
    )
    metadata.create_all(op.get_bind())
    for index in events.indexes:
        index.create(op.get_bind(), checkfirst=True)
    present = sa.inspect(op.get_bind()).get_columns("drained_backends")
    if all(column["name"] != "address" for column in present):
        op.add_column("drained_backends", sa.Column("address", sa.Text))
