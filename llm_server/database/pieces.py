"""Long texts, stored as pieces so that a conversation's turns share what they have in common.

A row's manifest lists the ids of the pieces of each long column. Pieces are shared only within a
scope, which is one member's requests of one day, and ends early at an erasure. So no piece needs a
count of its uses. When a manifest is deleted its scope is marked as stale, and once no process
writes to that scope any more, a sweep deletes the pieces that no manifest lists.

When SQLite deletes a row it moves the neighbours, and leaves copies of them that a later erasure
would miss. So there a piece is first overwritten in place with zeros, and its row goes only once
all older ones have gone.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import takewhile
from typing import TypedDict

import orjson
import sqlalchemy as sa

from llm_server.database.connection import Database, DatabaseThread, newer, upsert
from llm_server.database.tables import manifests, pieces, prompts, stale_scopes
from llm_server.generation import Json, json_text
from llm_server.util.redaction import digest

MISSING = " [This part was not stored.] "

_STEP = 100  # pieces that one transaction deletes, so that the write-ahead log stays small
_MARGIN = 64  # rows that stay before the first live one, so that no page with text is touched
_IDS_AT_ONCE = 5000
_INSERT = {
    "mysql": "INSERT IGNORE INTO {} VALUES (%s, %s, %s)",
    "sqlite": "INSERT OR IGNORE INTO {} VALUES (?, ?, ?)",
}


class Manifest(TypedDict):
    """It stands under `manifest` in a journal's row."""

    scope: str
    pieces: dict[str, list[str]]  # by column
    new: dict[str, str]  # the text of those that are neither in SQL nor earlier in the journal


def scope_name(until: float, *parts: object) -> str:
    """Names sort by the time until which requests may join their scope."""
    return f"{int(until):010}{digest(repr(parts))[:20]}"


def add_pieces(connection: sa.Connection, rows: Sequence[Json]) -> None:
    """A row that was erased on its way still adds its pieces, since later rows may need them."""
    texts, listed, stale = [], [], set()
    for row in rows:
        if manifest := row.get("manifest"):
            scope = manifest["scope"]
            if row["ip"]:
                listed.append((row["request_id"], scope, json_text(manifest["pieces"])))
            elif scope < scope_name(1):  # No other row shares it.
                continue
            else:
                stale.add(scope)
            texts += [(scope, name, text) for name, text in manifest["new"].items()]
    for table, values in ((pieces, sorted(texts)), (manifests, listed)):
        if values:
            connection.exec_driver_sql(_INSERT[connection.dialect.name].format(table.name), values)
    _mark(connection, stale)


def whole_texts(
    connection: sa.Connection, request_ids: Collection[str]
) -> dict[str, dict[str, str]]:
    """Returns the long columns of those of these requests that have any."""
    found = connection.execute(
        manifests.select().where(manifests.c.request_id.in_(request_ids))
    ).all()
    texts: dict[str, dict[str, str]] = {}
    wholes = {}
    for request_id, scope, listed in found:
        columns, known = orjson.loads(listed), texts.setdefault(scope, {})
        wanted = list({name for names in columns.values() for name in names} - known.keys())
        for at in range(0, len(wanted), _IDS_AT_ONCE):
            these = (pieces.c.scope == scope) & pieces.c.id.in_(wanted[at : at + _IDS_AT_ONCE])
            texts_by_id = sa.select(pieces.c.id, pieces.c.text).where(these, _has_text(connection))
            known.update(connection.execute(texts_by_id).all())
        wholes[request_id] = {
            column: "".join([known.get(name, MISSING) for name in names])
            for column, names in columns.items()
        }
    return wholes


def drop_manifests(connection: sa.Connection, request_ids: Collection[str]) -> None:
    theirs = manifests.c.request_id.in_(request_ids)
    if scopes := set(connection.scalars(sa.select(manifests.c.scope).where(theirs))):
        connection.execute(manifests.delete().where(theirs))
        _mark(connection, scopes)


def drop_orphans(connection: sa.Connection) -> None:
    """An admin may have deleted rows of `prompts` by hand."""
    has_row = sa.exists().where(prompts.c.request_id == manifests.c.request_id)
    orphans = connection.scalars(sa.select(manifests.c.request_id).where(~has_row)).all()
    for at in range(0, len(orphans), _IDS_AT_ONCE):
        drop_manifests(connection, orphans[at : at + _IDS_AT_ONCE])


def _mark(connection: sa.Connection, scopes: Collection[str]) -> None:
    rows = [{"scope": scope, "marked_at": time.time()} for scope in sorted(scopes)]
    upsert(connection, stale_scopes, rows, newer)


def load_stale(connection: sa.Connection) -> dict[str, float]:
    return dict(connection.execute(stale_scopes.select()).all())


def is_open(scope: str) -> bool:
    return scope > scope_name(time.time())


def sweep(
    database: Database | DatabaseThread, stale: Mapping[str, float], pause: Callable[[], object]
) -> None:
    for scope, marked_at in stale.items():
        unused = database.run(_unused, scope)
        for at in range(0, len(unused), _STEP):
            database.run(_destroy, scope, unused[at : at + _STEP])
            pause()
        is_as_read = (stale_scopes.c.scope == scope) & (stale_scopes.c.marked_at == marked_at)
        while database.run(_delete_zeroed):
            pause()
        database.run(_delete, stale_scopes, is_as_read)


def _destroy(connection: sa.Connection, scope: str, names: list[str]) -> None:
    these = (pieces.c.scope == scope) & pieces.c.id.in_(names)
    if connection.dialect.name == "mysql":
        _delete(connection, pieces, these)
    else:
        zeros = sa.func.zeroblob(sa.func.length(sa.cast(pieces.c.text, sa.LargeBinary)))
        connection.execute(pieces.update().where(these).values(text=zeros))


def _delete_zeroed(connection: sa.Connection) -> bool:
    """Deletes a few of SQLite's oldest pieces if they are zeros. Returns whether there were any."""
    if connection.dialect.name == "mysql":
        return False
    query = f"SELECT rowid, typeof(text) FROM pieces ORDER BY rowid LIMIT {_STEP + _MARGIN}"
    oldest = connection.exec_driver_sql(query).all()
    zeroed = [rowid for rowid, _ in takewhile(lambda row: row[1] == "blob", oldest)]
    if gone := zeroed if len(zeroed) == len(oldest) < _STEP + _MARGIN else zeroed[:-_MARGIN]:
        delete = "DELETE FROM pieces WHERE rowid <= ? AND typeof(text) = 'blob'"
        connection.exec_driver_sql(delete, (gone[-1],))
    return bool(gone)


def _has_text(connection: sa.Connection) -> sa.ColumnElement[bool]:
    return (
        sa.true() if connection.dialect.name == "mysql" else sa.func.typeof(pieces.c.text) == "text"
    )


def _unused(connection: sa.Connection, scope: str) -> list[str]:
    unused = set(
        connection.scalars(
            sa.select(pieces.c.id).where(pieces.c.scope == scope, _has_text(connection))
        )
    )
    theirs = sa.select(manifests.c.pieces).where(manifests.c.scope == scope)
    for listed in connection.scalars(theirs.execution_options(yield_per=100)):
        unused.difference_update(*orjson.loads(listed).values())
    return sorted(unused)


def _delete(connection: sa.Connection, table: sa.Table, which: sa.ColumnElement[bool]) -> None:
    connection.execute(table.delete().where(which))
