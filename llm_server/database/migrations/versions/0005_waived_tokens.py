"""The prompt tokens that quotas did not count, since they repeated an earlier prompt."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for table in ("prompts", "daily_usage", "usage_detail"):
        columns = sa.inspect(op.get_bind()).get_columns(table)
        if all(column["name"] != "waived_tokens" for column in columns):
            column = sa.Column("waived_tokens", sa.BigInteger, nullable=False, server_default="0")
            op.add_column(table, column)
