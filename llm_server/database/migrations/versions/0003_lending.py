"""Keys that may lend, and the budgets of paid APIs."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    # MySQL cannot roll back a change of schema, so each step is safe to repeat after a crash.
    connection = op.get_bind()
    if all(it["name"] != "lender" for it in sa.inspect(connection).get_columns("token_auth")):
        op.add_column("token_auth", sa.Column("lender", sa.Boolean))
    sa.Table(
        "overflow_days",
        sa.MetaData(),
        sa.Column("backend", sa.String(255), primary_key=True),
        sa.Column("day", sa.String(10), primary_key=True),
        sa.Column("tokens", sa.BigInteger, nullable=False),
        mysql_charset="utf8mb4",
        mysql_collate="utf8mb4_bin",
    ).create(connection, checkfirst=True)
