"""Members. A key's row that names no other member is a member of its own, so no row changes."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_MYSQL: dict[str, Any] = {"mysql_charset": "utf8mb4", "mysql_collate": "utf8mb4_bin"}


def upgrade() -> None:
    inspector = sa.inspect(op.get_bind())
    present = {column["name"] for column in inspector.get_columns("token_auth")}
    for column in (
        sa.Column("member", sa.String(16)),
        sa.Column("label", sa.String(64)),
        sa.Column("origin", sa.String(32)),
        sa.Column("suspended", sa.Boolean),
        sa.Column("has_left", sa.Boolean),
    ):
        if column.name not in present:
            op.add_column("token_auth", column)
    metadata = sa.MetaData()
    sessions = sa.Table(
        "member_sessions",
        metadata,
        sa.Column("digest", sa.String(64), primary_key=True),
        sa.Column("member", sa.String(16), nullable=False),
        sa.Column("token", sa.String(16)),
        sa.Column("is_link", sa.Boolean, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        **_MYSQL,
    )
    identities = sa.Table(
        "identities",
        metadata,
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("provider", sa.String(255), nullable=False),
        sa.Column("member", sa.String(16), nullable=False),
        sa.Column("name", sa.String(64), nullable=False),
        sa.Column("tier", sa.String(64)),
        sa.Column("tokens", sa.Text, nullable=False),
        sa.Column("confirmed_at", sa.Double, nullable=False),
        sa.Column("check_at", sa.Double, nullable=False),
        **_MYSQL,
    )
    for table in (sessions, identities):
        table.create(op.get_bind(), checkfirst=True)
    for name, indexed in (("token_auth", "member"), ("identities", "check_at")):
        indexes = sa.inspect(op.get_bind()).get_indexes(name)
        if all(index["name"] != f"ix_{name}_{indexed}" for index in indexes):
            op.create_index(f"ix_{name}_{indexed}", name, [indexed])
