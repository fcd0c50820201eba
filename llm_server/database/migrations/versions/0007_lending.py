"""Trusted lenders, lenders' credit, and each request's timeline."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    inspector = sa.inspect(op.get_bind())
    for table, column in (
        ("token_auth", sa.Column("trusted", sa.Boolean)),
        ("prompts", sa.Column("timeline", sa.Text)),
        (
            "daily_usage",
            sa.Column("free_requests", sa.BigInteger, nullable=False, server_default="0"),
        ),
    ):
        if all(present["name"] != column.name for present in inspector.get_columns(table)):
            op.add_column(table, column)
    sa.Table(
        "credits",
        sa.MetaData(),
        sa.Column("member", sa.String(16), primary_key=True),
        sa.Column("backend", sa.String(64), primary_key=True),
        sa.Column("earned", sa.BigInteger, nullable=False),
        sa.Column("confirmed", sa.BigInteger, nullable=False),
        sa.Column("spent", sa.BigInteger, nullable=False),
        mysql_charset="utf8mb4",
        mysql_collate="utf8mb4_bin",
    ).create(op.get_bind(), checkfirst=True)
