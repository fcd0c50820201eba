"""Long texts are stored in pieces that a member's requests share. Earlier rows stay as they are."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "0008"
down_revision = "0007"

_MYSQL: dict[str, Any] = {"mysql_charset": "utf8mb4", "mysql_collate": "utf8mb4_bin"}


def upgrade() -> None:
    metadata = sa.MetaData()
    sa.Table(
        "pieces",
        metadata,
        sa.Column("scope", sa.String(32), primary_key=True),
        sa.Column("id", sa.String(16), primary_key=True),
        sa.Column("text", sa.Text, nullable=False),
        **_MYSQL,
    )
    manifests = sa.Table(
        "manifests",
        metadata,
        sa.Column("request_id", sa.String(32), primary_key=True),
        sa.Column("scope", sa.String(32), nullable=False, index=True),
        sa.Column("pieces", sa.Text().with_variant(mysql.LONGTEXT(), "mysql"), nullable=False),
        **_MYSQL,
    )
    sa.Table(
        "stale_scopes",
        metadata,
        sa.Column("scope", sa.String(32), primary_key=True),
        sa.Column("marked_at", sa.Double, nullable=False),
        **_MYSQL,
    )
    metadata.create_all(op.get_bind())
    for index in manifests.indexes:
        index.create(op.get_bind(), checkfirst=True)
