"""Totals that outlive the request log: by key, model and day, and the recent load."""

import operator
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from llm_server.database.connection import upsert
from llm_server.database.tables import daily_usage, hourly_load, prompts, visitors
from llm_server.generation import Json

HOUR = 3600
DAY = 24 * HOUR

# All that is read of a row to count it.
USAGE_COLUMNS = (
    *("request_id", "timestamp", "ip", "token", "model"),
    *("charged", "prompt_tokens", "response_tokens"),
)

_COUNTS = ("requests", "prompt_tokens", "response_tokens")


class Totals(NamedTuple):
    uses: int = 0
    tokens_today: int = 0


def day_of(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(timestamp))


def add_usage(connection: sa.Connection, rows: Iterable[Json]) -> None:
    days: dict[tuple[str, str, str], list[int]] = {}
    hours: dict[int, list[int]] = {}
    seen: dict[str, float] = {}
    for row in rows:
        if not row["charged"]:
            continue
        at = row["timestamp"]
        day = days.setdefault((row["token"] or "", day_of(at), row["model"]), [0, 0, 0])
        hour = hours.setdefault(int(at // HOUR * HOUR), [0, 0])
        day[0] += 1
        day[1] += row["prompt_tokens"]
        day[2] += row["response_tokens"]
        hour[0] += 1
        hour[1] += row["response_tokens"]
        seen[row["token"] or row["ip"]] = at
    # In order, so that two nodes take their row locks the same way round.
    for table, totals, merge in (
        (daily_usage, [(*key, *counts) for key, counts in sorted(days.items())], operator.add),
        (hourly_load, [(key, *counts) for key, counts in sorted(hours.items())], operator.add),
        (visitors, sorted(seen.items()), lambda old, new: sa.case((new > old, new), else_=old)),
    ):
        names = table.c.keys()
        upsert(connection, table, [dict(zip(names, v, strict=True)) for v in totals], merge)


def key_totals(
    connection: sa.Connection, key_ids: Iterable[str] | None = None
) -> dict[str, Totals]:
    usage = daily_usage.c
    today = sa.case(
        (usage.day == day_of(time.time()), usage.prompt_tokens + usage.response_tokens), else_=0
    )
    query = sa.select(usage.token, sa.func.sum(usage.requests), sa.func.sum(today))
    if key_ids is not None:
        query = query.where(usage.token.in_(list(key_ids)))
    rows = connection.execute(query.group_by(usage.token))
    return {key_id: Totals(int(uses), int(tokens)) for key_id, uses, tokens in rows}


def last_minute(connection: sa.Connection, key_id: str) -> dict[str, float]:
    """When each of a key's requests of the last minute arrived, by request id."""
    query = sa.select(prompts.c.request_id, prompts.c.timestamp).where(
        prompts.c.token == key_id, prompts.c.timestamp > time.time() - 60, prompts.c.charged
    )
    return {row.request_id: row.timestamp for row in connection.execute(query)}


def usage_report(
    connection: sa.Connection, by: Sequence[str], since: str = "", key_id: str | None = None
) -> list[Json]:
    """Totals from the day `since`, grouped by any of "key", "model" and "day"."""
    groups = [daily_usage.c["token" if name == "key" else name].label(name) for name in by]
    sums = [sa.cast(sa.func.sum(daily_usage.c[n]), sa.BigInteger).label(n) for n in _COUNTS]
    query = sa.select(*groups, *sums).where(daily_usage.c.day >= since)
    if key_id is not None:
        query = query.where(daily_usage.c.token == key_id)
    rows = connection.execute(query.group_by(*groups).order_by(*groups))
    return [dict(row) for row in rows.mappings()]


def active_users(connection: sa.Connection) -> dict[str, int]:
    now = time.time()
    count = sa.select(sa.func.count()).select_from(visitors)
    return {
        name: connection.scalar(count.where(visitors.c.last_seen > now - seconds)) or 0
        for name, seconds in (("last_5_minutes", 300), ("last_24_hours", DAY))
    }


def forget_old_activity(connection: sa.Connection) -> None:
    before = time.time() - DAY - HOUR
    connection.execute(visitors.delete().where(visitors.c.last_seen < before))
    connection.execute(hourly_load.delete().where(hourly_load.c.hour < before))
