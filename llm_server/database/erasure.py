"""Removes what identifies a member and what they wrote. Their usage totals stay."""

import time
from collections.abc import Sequence
from types import MappingProxyType

import sqlalchemy as sa

from llm_server.database.connection import upsert
from llm_server.database.tables import erasures, prompts, usage_detail
from llm_server.database.usage import blur_usage
from llm_server.generation import Json

_ERASED = MappingProxyType(
    dict.fromkeys(
        ("prompt", "response", "parameters", "headers", "error", "request_url", "end_user")
    )
    | {"ip": ""}
)
_BATCH = 200
_CHECKPOINT_TRIES = 5


def begin_erasure(connection: sa.Connection, key_id: str) -> float:
    row = {"token": key_id, "erased_at": (now := time.time())}
    upsert(connection, erasures, [row], lambda _, new: new)
    return now


def erase_rows(connection: sa.Connection, key_id: str, until: float) -> list[float]:
    """The latest few, so that others can write between. Returns their times."""
    row = prompts.c
    left = sa.select(row.id, row.timestamp).where(
        row.token == key_id, row.timestamp <= until, row.ip != ""
    )
    found = connection.execute(left.order_by(row.timestamp.desc()).limit(_BATCH)).all()
    if found:
        ids = [it.id for it in found]
        connection.execute(prompts.update().where(row.id.in_(ids)).values(dict(_ERASED)))
    else:
        blur_usage(connection, usage_detail.c.token == key_id)
    return [it.timestamp for it in found]


def erase_latecomers(connection: sa.Connection, rows: Sequence[Json]) -> None:
    """Those that were running, or waiting in a journal, when their key was erased."""
    if key_ids := {row["token"] for row in rows if row["token"]}:
        found = connection.execute(erasures.select().where(erasures.c.token.in_(key_ids)))
        erased_at = {it.token: it.erased_at for it in found}
        for row in rows:
            if row["timestamp"] <= erased_at.get(row["token"], 0):
                row.update(_ERASED, network="")


def leave_no_copy(connection: sa.Connection) -> bool:
    """SQLite keeps old text in free pages and in its log. Returns whether both are gone."""
    if connection.dialect.name != "sqlite":
        return True
    connection.exec_driver_sql("VACUUM")
    tries = (
        connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
        for _ in range(_CHECKPOINT_TRIES)
    )
    return any(not outcome.one().busy for outcome in tries)
