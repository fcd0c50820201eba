"""Whether a key's member agrees that lenders may read their prompts."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    # MySQL cannot roll back a change of schema, so the step is safe to repeat after a crash.
    if all(it["name"] != "lent" for it in sa.inspect(op.get_bind()).get_columns("token_auth")):
        op.add_column("token_auth", sa.Column("lent", sa.Boolean))
