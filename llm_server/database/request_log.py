"""Writes and prunes the `prompts` table."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from llm_server.database.credits import Credit, add_credit, credits_of, lenders_in
from llm_server.database.erasure import erase_latecomers
from llm_server.database.history import add_history
from llm_server.database.pieces import add_pieces, drop_manifests
from llm_server.database.tables import prompts, usage_detail
from llm_server.database.usage import Totals, add_usage, blur_usage, day_of, key_totals
from llm_server.generation import Json, json_text

TEXT_COLUMNS = ("prompt", "response", "parameters", "headers")

_COLUMNS = tuple(column.name for column in prompts.c if not column.primary_key)
_END_STEPS = 20  # A large batch has hundreds of steps, of which the first and the last are kept.
_PRUNE_ROWS = 200
_PRUNE_CHARACTERS = 500_000  # What is deleted is overwritten, and so passes through the WAL.
_WIDTHS = {"ip": 64, "model": 255, "backend_url": 2000, "request_url": 2000, "error": 2000}


class Account(NamedTuple):
    """All that the limits need to know of a member, a key or an address."""

    uses: int = 0
    tokens_today: int = 0
    earned: int = 0
    spent: int = 0


def without_text(row: Json) -> Json:
    return row | dict.fromkeys((*TEXT_COLUMNS, "manifest"))


def insert_rows(connection: sa.Connection, rows: Sequence[Json]) -> dict[str, Account]:
    """Adds the rows that are not there yet, and their usage. Returns their keys' new totals."""
    fresh = {row["request_id"]: row for row in rows}
    stored = sa.select(prompts.c.request_id).where(prompts.c.request_id.in_(list(fresh)))
    for request_id in connection.scalars(stored).all():
        del fresh[request_id]
    if fresh:
        erase_latecomers(connection, list(fresh.values()))
        _insert(connection, list(fresh.values()))
    return _totals(connection, rows)


def insert_usage(connection: sa.Connection, rows: Sequence[Json]) -> dict[str, Account]:
    """Adds the usage of requests whose rows are lost."""
    erase_latecomers(connection, rows)
    add_credit(connection, rows)
    add_usage(connection, rows)
    return _totals(connection, rows)


def accounts_of(row: Json) -> list[str]:
    """Returns the member's or address's account, that of a further key, and its lenders'."""
    own = (row.get("account") or row["token"], row.get("key_account"))
    return [*filter(None, own), *lenders_in(row)]


def load_accounts(connection: sa.Connection, ids: Collection[str]) -> dict[str, Account]:
    totals, credits = key_totals(connection, ids), credits_of(connection, ids)
    return {
        name: Account(*totals.get(name, Totals()), *credits.get(name, Credit())) for name in ids
    }


def _totals(connection: sa.Connection, rows: Sequence[Json]) -> dict[str, Account]:
    key_ids = {account for row in rows for account in accounts_of(row)}
    return load_accounts(connection, key_ids) if key_ids else {}


def _insert(connection: sa.Connection, rows: list[Json]) -> None:
    for row in rows:
        row.setdefault("waived_tokens", 0)
        if steps := row.get("steps"):
            row["timeline"] = json_text(steps[:_END_STEPS] + steps[_END_STEPS:][-_END_STEPS:])
        for column, width in _WIDTHS.items():
            if row[column] and len(row[column]) > width:
                row[column] = row[column][:width]
    if connection.dialect.name == "mysql":
        _fit_packet(connection, rows)
    # The rows hold only what drivers take as it is, so SQLAlchemy need not convert each value.
    marks = ", ".join(["%s" if connection.dialect.name == "mysql" else "?"] * len(_COLUMNS))
    statement = f"INSERT INTO prompts ({', '.join(_COLUMNS)}) VALUES ({marks})"
    connection.exec_driver_sql(statement, [tuple(map(row.get, _COLUMNS)) for row in rows])
    add_pieces(connection, rows)
    add_history(connection, rows)
    add_credit(connection, rows)
    add_usage(connection, rows)


def _fit_packet(connection: sa.Connection, rows: list[Json]) -> None:
    """MySQL drops the connection over a statement that is too large, which would look like an
    outage for ever. Such a row loses the start of its longest text instead."""
    limit = connection.scalar(sa.text("SELECT @@max_allowed_packet")) - 65536
    for row in rows:
        while sum(_escaped_size(row[column]) for column in TEXT_COLUMNS) > max(limit, 4096):
            longest = max(TEXT_COLUMNS, key=lambda column: len(row[column] or ""))
            row[longest] = row[longest][len(row[longest]) // 4 + 1 :]


def _escaped_size(text: str | None) -> int:
    return len(text.encode()) + sum(map(text.count, "\0\n\r\x1a\\'\"")) if text else 0


def prune(connection: sa.Connection, before: float) -> bool:
    """Deletes a few old rows, and returns whether there were any."""
    size: Any = sum(sa.func.coalesce(sa.func.length(prompts.c[name]), 0) for name in TEXT_COLUMNS)
    old = sa.select(prompts.c.request_id, size).where(prompts.c.timestamp < before)
    ids, room = [], _PRUNE_CHARACTERS
    with connection.execute(old.order_by(prompts.c.timestamp).limit(_PRUNE_ROWS)) as rows:
        for request_id, characters in rows:
            ids.append(request_id)
            if (room := room - characters) <= 0:
                break
    if ids:
        connection.execute(prompts.delete().where(prompts.c.request_id.in_(ids)))
        drop_manifests(connection, ids)
    return bool(ids)


def forget_old_addresses(connection: sa.Connection, before: float) -> None:
    """Removes addresses from the totals of earlier days, so that none outlives its rows."""
    blur_usage(connection, usage_detail.c.day < day_of(before))
