"""What the pages read. No query here grows with the length of the request log."""

import math
import time
from datetime import UTC, datetime
from typing import Literal

import sqlalchemy as sa
from pydantic import BaseModel, ConfigDict, Field

from llm_server.database.tables import hourly_load, prompts
from llm_server.database.usage import HOUR
from llm_server.errors import NotFound
from llm_server.generation import Json

MOST_SEARCHED = 20_000
MOST_TIMED = 10_000

Outcome = Literal["served", "refused", "failed", "cancelled"]

_LISTED = (
    *("id", "request_id", "timestamp", "ip", "token", "api", "model", "outcome", "status"),
    *("prompt_tokens", "response_tokens", "queue_time", "first_token_time", "gen_time"),
)
_PERCENTILES = (50, 90, 99)

_row = prompts.c


class LogFilter(BaseModel):
    """`cursor` is the `next` of the page before. Times without a zone are UTC."""

    model_config = ConfigDict(extra="forbid")

    token: str | None = None
    ip: str | None = None
    model: str | None = None
    outcome: Outcome | None = None
    since: datetime | None = None
    until: datetime | None = None
    cursor: str | None = Field(None, pattern=r"^[0-9]{1,12}(\.[0-9]{1,20})?_[0-9]{1,18}$")
    limit: int = Field(50, ge=1, le=500)


def list_requests(connection: sa.Connection, wanted: LogFilter) -> Json:
    """A page of rows, newest first. It may be short and still have a `next`: with several filters,
    one call searches only so far."""
    conditions = _period(wanted)
    equal = wanted.model_dump(include={"token", "ip", "model", "outcome"}, exclude_none=True)
    leader, horizon = next(iter(equal), None), None
    if len(equal) > 1:
        # Follow the index of the rarest value, which reaches furthest back for the same work.
        reach = {by: _reach(connection, _row[by] == equal[by], *conditions) for by in equal}
        leader = min(reach, key=lambda by: reach[by] or 0)
        if horizon := reach[leader]:
            conditions.append(_row.timestamp >= horizon)
    for by, value in equal.items():
        # An expression has no index, which leaves the planner only the one that was chosen.
        conditions.append((_row[by] if by == leader else _row[by].concat("")) == value)
    query = sa.select(*(_row[name] for name in _LISTED)).where(*conditions)
    query = query.order_by(_row.timestamp.desc(), _row.id.desc()).limit(wanted.limit + 1)
    rows = [_plain(row) for row in connection.execute(query).mappings()]
    if len(rows) > wanted.limit:
        rows.pop()
        cursor = f"{rows[-1]['timestamp']!r}_{rows[-1]['id']}"
        return {"requests": rows, "next": cursor, "searched_back_to": None}
    return {"requests": rows, "next": horizon and f"{horizon!r}_0", "searched_back_to": horizon}


def _period(wanted: LogFilter) -> list[sa.ColumnElement[bool]]:
    # One upper bound, because SQLite would seek to the first of two and walk to the other.
    ends = [(_seconds(wanted.until), 0)] if wanted.until else []
    if wanted.cursor:
        moment, _, row_id = wanted.cursor.partition("_")
        ends.append((float(moment), int(row_id)))
    conditions = [_row.timestamp >= _seconds(wanted.since)] if wanted.since else []
    if ends:
        end, end_id = min(ends)
        conditions += [_row.timestamp <= end, (_row.timestamp != end) | (_row.id < end_id)]
    return conditions


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _reach(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> float | None:
    """The time of the last row that one call may search. None if there are fewer."""
    query = sa.select(_row.timestamp).where(*conditions).order_by(_row.timestamp.desc())
    last: float | None = connection.scalar(query.offset(MOST_SEARCHED - 1).limit(1))
    return last


def load_request(connection: sa.Connection, request_id: str) -> Json:
    found = connection.execute(prompts.select().where(_row.request_id == request_id))
    if not (row := found.mappings().first()):
        raise NotFound("The log has no request with that id.")
    return _plain(row)


def timings(connection: sa.Connection, since: float, until: float = 1e12) -> Json:
    """Percentiles, in seconds, over the latest requests that were served in that time."""
    query = sa.select(_row.queue_time, _row.first_token_time)
    query = query.where(_row.outcome == "served", _row.timestamp.between(since, until))
    rows = connection.execute(query.order_by(_row.timestamp.desc()).limit(MOST_TIMED)).all()
    return {
        "requests": len(rows),
        "wait": _percentiles([row[0] for row in rows]),
        "first_token": _percentiles([row[1] for row in rows]),
    }


def _percentiles(measured: list[float | None]) -> dict[str, float | None]:
    values = sorted(value for value in measured if value is not None)
    return {
        f"p{rank}": values[math.ceil(len(values) * rank / 100) - 1] if values else None
        for rank in _PERCENTILES
    }


def last_day(connection: sa.Connection) -> dict[int, int]:
    """Requests by the start of their hour, for this hour and the 23 before it."""
    now = int(time.time() // HOUR * HOUR)
    hours = range(now - 23 * HOUR, now + 1, HOUR)
    rows = connection.execute(hourly_load.select().where(hourly_load.c.hour >= hours[0]))
    counts = {row.hour: row.requests for row in rows}
    return {hour: counts.get(hour, 0) for hour in hours}


def _plain(row: sa.RowMapping) -> Json:
    """SQLAlchemy's names are a subclass of str, which orjson refuses as a key."""
    return {f"{name}": value for name, value in row.items()}
