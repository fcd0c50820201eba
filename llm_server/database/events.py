"""Dated events, such as a backend going down. Each is a change of some subject's state.

Every process reports the changes that it sees. One is stored only if it is news: it is later than
its subject's last event, and has another state. Two processes that report it at the same moment
give it the same number, so one of them is ignored.
"""

from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

import sqlalchemy as sa

from llm_server.database.tables import events
from llm_server.generation import Json

Kind = Literal["backend", "lender", "error", "drain", "maintenance", "start", "config"]

_MAX_LISTED = 500

_event = events.c


class Event(NamedTuple):
    kind: Kind
    subject: str  # a backend's name, or a node's
    state: str  # It is empty for the usual one, which is no news at first.
    text: str
    timestamp: float = 0


def add_events(connection: sa.Connection, reported: Iterable[Event]) -> None:
    insert = events.insert().prefix_with("OR IGNORE", dialect="sqlite")
    insert = insert.prefix_with("IGNORE", dialect="mysql")
    for event in reported:
        its = events.select().where(_event.kind == event.kind, _event.subject == event.subject)
        last = connection.execute(its.order_by(_event.number.desc()).limit(1)).first()
        if last and last.state != event.state and last.timestamp <= event.timestamp:
            connection.execute(insert, event._asdict() | {"number": last.number + 1})
        elif event.state and not last:
            # The first config is no change, and is kept only to be compared with the next.
            text = "" if event.kind == "config" else event.text
            connection.execute(insert, event._asdict() | {"number": 1, "text": text})


def load_events(connection: sa.Connection, since: float, until: float) -> list[Json]:
    return _latest(connection, _event.timestamp >= since, _event.timestamp < until)


def load_troubles(connection: sa.Connection, backends: Collection[str]) -> list[Json]:
    is_trouble = (_event.kind == "error") | ((_event.kind == "backend") & (_event.state != ""))
    return _latest(connection, is_trouble, _event.subject.in_(backends))


def _latest(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Json]:
    names = ("timestamp", "kind", "subject", "text")
    query = sa.select(*(_event[name] for name in names)).where(_event.text != "", *conditions)
    rows = connection.execute(query.order_by(_event.timestamp.desc()).limit(_MAX_LISTED))
    return [dict(zip(names, row, strict=True)) for row in rows]
