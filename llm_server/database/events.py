"""Dated events, such as a backend going down. Each is a change of some subject's state.

Every process reports the changes that it sees. One is stored only if it is news: it is later than
its subject's last event, and has another state. Two processes that report it at the same moment
give it the same number, so one of them is ignored.
"""

from collections.abc import Iterable
from operator import itemgetter
from typing import Literal, NamedTuple

import sqlalchemy as sa

from llm_server.config.backend_names import backend_name
from llm_server.config.schema import Settings
from llm_server.database.tables import events
from llm_server.generation import Json

Kind = Literal["backend", "lender", "error", "drain", "maintenance", "start", "config"]

BACKEND = "{backend}"  # At the start of a text, it stands for the subject's name of today.

_LASTING = ("backend", "drain", "maintenance", "config")
_MAX_LISTED, _MAX_ERRORS, _MAX_KEPT = 500, 100, 20_000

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


def load_events(
    connection: sa.Connection, since: float, until: float, settings: Settings
) -> list[Json]:
    """Errors have a limit of their own, so that one noisy backend hides nothing else."""
    period = (_event.timestamp >= since) & (_event.timestamp < until)
    errors = _latest(connection, period & (_event.kind == "error"), _MAX_ERRORS)
    others = _latest(connection, period & (_event.kind != "error"), _MAX_LISTED)
    newest_first = sorted(errors + others, key=itemgetter("timestamp"), reverse=True)
    return [_named(event, settings) for event in newest_first]


def load_troubles(
    connection: sa.Connection, backend: str, count: int, settings: Settings
) -> list[Json]:
    is_trouble = _event.kind.in_(("error", "backend")) & (_event.state != "")
    return [
        _named(it, settings)
        for it in _latest(connection, is_trouble & (_event.subject == backend), count)
    ]


def _latest(connection: sa.Connection, which: sa.ColumnElement[bool], count: int) -> list[Json]:
    names = ("timestamp", "kind", "subject", "text")
    query = sa.select(*(_event[name] for name in names)).where(_event.text != "", which)
    rows = connection.execute(query.order_by(_event.timestamp.desc()).limit(count))
    return [dict(zip(names, row, strict=True)) for row in rows]


def _named(event: Json, settings: Settings) -> Json:
    if not event["text"].startswith(BACKEND):
        return event
    name = backend_name(event["subject"], settings)
    return event | {"subject": name, "text": name + event["text"].removeprefix(BACKEND)}


def prune_events(connection: sa.Connection, before: float) -> None:
    """A lasting state keeps its last event, without which its next change would be no news."""
    newest_first = sa.select(_event.timestamp).order_by(_event.timestamp.desc())
    oldest_kept = connection.scalar(newest_first.offset(_MAX_KEPT).limit(1)) or 0
    lasts = sa.select(_event.kind, _event.subject, sa.func.max(_event.number))
    lasts = lasts.where(_event.kind.in_(_LASTING)).group_by(_event.kind, _event.subject)
    is_last = sa.tuple_(*events.primary_key).in_(list(map(tuple, connection.execute(lasts))))
    connection.execute(events.delete().where(_event.timestamp < max(before, oldest_kept), ~is_last))
