"""The daily budgets of paid APIs: in SQL alone, so that no restart or node can add to one."""

import operator

import sqlalchemy as sa

from llm_server.database.connection import upsert
from llm_server.database.tables import overflow_days

_row = overflow_days.c


def set_aside(connection: sa.Connection, backend: str, day: str, budget: int, wanted: range) -> int:
    """Returns how many of the `wanted` tokens it has taken, or 0 if too few were left."""
    add_tokens(connection, backend, day, 0)  # which holds the row until the end
    taken = connection.scalar(
        sa.select(_row.tokens).where(_row.backend == backend[:255], _row.day == day)
    )
    granted = min(budget - int(taken or 0), wanted[-1])
    if granted < wanted.start:
        return 0
    add_tokens(connection, backend, day, granted)
    return granted


def add_tokens(connection: sa.Connection, backend: str, day: str, tokens: int) -> None:
    row = {"backend": backend[:255], "day": day, "tokens": tokens}
    upsert(connection, overflow_days, [row], operator.add)


def taken_on(connection: sa.Connection, day: str) -> dict[str, int]:
    rows = connection.execute(sa.select(_row.backend, _row.tokens).where(_row.day == day))
    return {row.backend: row.tokens for row in rows}
