"""Removes what identifies a caller and what they wrote. Their usage totals stay.

It works in short transactions, so that others can write in between. SQLite runs with
`secure_delete`, which overwrites whatever is removed, so the file need not be rewritten.
"""

import time
from collections.abc import Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

import sqlalchemy as sa

from llm_server.database.connection import LOCK_WAIT_SECONDS, newer, upsert
from llm_server.database.keys import find_key
from llm_server.database.pieces import drop_manifests
from llm_server.database.tables import erasures, prompts, usage_detail, visitors
from llm_server.database.usage import DAY, blur_usage, ids_of_member
from llm_server.generation import Json
from llm_server.util.redaction import digest

_TEXTS = ("prompt", "response", "parameters", "headers", "error", "request_url", "end_user")
_ERASED = MappingProxyType(dict.fromkeys(_TEXTS) | {"ip": ""})
_STEP_ROWS = 2000
_STEP_SECONDS = 0.1


class Subject(NamedTuple):
    """Whose rows are erased. An address stands only for the rows that came without a key, since
    members may share it."""

    kind: Literal["member", "address", "request"]
    name: str  # the member's id, the address, or the request's id
    network: str = ""  # under which the totals count that address
    key_ids: tuple[str, ...] = ()  # of that member

    @property
    def mark(self) -> str:
        """The subject's name in `erasures`, a table that must not keep an address."""
        return self.name if self.kind == "member" else f"#{digest(self.name)[:15]}"

    @property
    def rows(self) -> sa.ColumnElement[bool]:
        row = prompts.c
        if self.kind == "address":
            return (row.ip == self.name) & (sa.func.coalesce(row.token, "") == "")
        return row.token.in_(self.key_ids) if self.kind == "member" else row.request_id == self.name


def member_subject(connection: sa.Connection, reference: str) -> Subject:
    member = find_key(connection, reference).member
    return Subject("member", member, key_ids=tuple(ids_of_member(connection, member)))


def begin_erasure(connection: sa.Connection, subject: Subject) -> float:
    row = {"token": subject.mark, "erased_at": (now := time.time())}
    upsert(connection, erasures, [row], newer)
    return now


def recent_erasures(connection: sa.Connection) -> dict[str, float]:
    """Returns each member's latest, and under `#` the latest of any address or request."""
    recent = erasures.select().where(erasures.c.erased_at > (time.time() // DAY - 1) * DAY)
    found = connection.execute(recent.order_by(erasures.c.erased_at))
    return {"#" if mark.startswith("#") else mark: erased_at for mark, erased_at in found}


def erase_rows(connection: sa.Connection, subject: Subject, until: float) -> list[float]:
    """Erases the latest few rows, and returns their times."""
    row, deadline = prompts.c, time.monotonic() + _STEP_SECONDS
    unerased = subject.rows & (row.timestamp <= until) & (row.ip != "")
    left = sa.select(row.id, row.request_id, row.timestamp).where(unerased)
    erase = prompts.update().where(row.id == sa.bindparam("row_id")).values(dict(_ERASED))
    erased = []
    for found in connection.execute(left.order_by(row.timestamp.desc()).limit(_STEP_ROWS)).all():
        connection.execute(erase, {"row_id": found.id})
        erased.append(found)
        if time.monotonic() > deadline:
            break
    drop_manifests(connection, [found.request_id for found in erased])
    return [found.timestamp for found in erased]


def has_rows(connection: sa.Connection, subject: Subject) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(subject.rows))))


def erase_from_totals(connection: sa.Connection, subject: Subject) -> None:
    detail = usage_detail.c
    if subject.kind == "member":
        blur_usage(connection, detail.token.in_(subject.key_ids))
    elif subject.kind == "address":
        blur_usage(connection, (detail.token == "") & (detail.address == subject.network))
        connection.execute(visitors.delete().where(visitors.c.client == subject.name))


def erase_latecomers(connection: sa.Connection, rows: Sequence[Json]) -> None:
    """Erases the rows that were running, or waiting in a journal, at the time of an erasure."""
    since = min(row["timestamp"] for row in rows)
    found = connection.execute(erasures.select().where(erasures.c.erased_at >= since))
    if erased_at := {erasure.token: erasure.erased_at for erasure in found}:
        for row in rows:
            member = row["token"] and (row.get("account") or row["token"])
            sender = Subject("member", member) if member else Subject("address", row["ip"])
            marks = (sender.mark, Subject("request", row["request_id"]).mark)
            if any(row["timestamp"] <= erased_at.get(mark, 0) for mark in marks):
                row.update(_ERASED, network="")


# What follows is for SQLite only.


def rebuild_address_indexes(connection: sa.Connection) -> None:
    """An index leaves copies of its entries behind when it splits a page."""
    for name in ("ix_prompts_ip", "usage_detail", "visitors"):
        connection.exec_driver_sql(f"REINDEX {name}")


def rewrite_once(connection: sa.Connection) -> None:
    """Earlier releases ran without `secure_delete`, and left old text all over the file."""
    is_sqlite = connection.dialect.name == "sqlite"
    if is_sqlite and not connection.scalar(sa.text("PRAGMA user_version")):
        connection.exec_driver_sql("VACUUM")
        connection.exec_driver_sql("PRAGMA user_version = 1")
        empty_write_ahead_log(connection)


def empty_write_ahead_log(connection: sa.Connection) -> bool:
    """Returns False if a reader or another checkpoint is in the way."""
    connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)")  # the bulk, which blocks nobody
    connection.exec_driver_sql("PRAGMA busy_timeout = 200")  # writers wait while this does
    try:
        return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one().busy
    finally:
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {LOCK_WAIT_SECONDS * 1000}")
