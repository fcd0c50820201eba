"""Figures by the hour, for each model and each backend.

They are added up from the rows' timelines in the transaction that writes those rows, so each
request counts once, whichever node served it. A request and its waits count in the hour of its
arrival, and a backend's work in the hours in which it was done.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from llm_server.config.backend_names import backend_name
from llm_server.config.schema import Settings
from llm_server.database.connection import greater, upsert
from llm_server.database.events import prune_events
from llm_server.database.tables import hourly_backends, hourly_requests
from llm_server.database.usage import DAY, HOUR
from llm_server.generation import Json

KEPT_DAYS = 90
OUTCOMES = ("served", "refused", "failed", "timed_out", "cancelled")
SHORTAGES = ("slot", "memory", "load", "backend")  # what a request can wait for

_Sums = defaultdict[tuple[int, str], defaultdict[str, float]]


def add_history(connection: sa.Connection, rows: Iterable[Json]) -> None:
    models: _Sums = defaultdict(lambda: defaultdict(float))
    backends: _Sums = defaultdict(lambda: defaultdict(float))
    for row in rows:
        _add_request(models[_hour_of(row["timestamp"]), row["model"]], row)
        for step in row.get("steps") or ():
            if "backend" in step:
                _add_attempt(backends, row["timestamp"] + step["at"], step)
    for table, sums in ((hourly_requests, models), (hourly_backends, backends)):
        zeros = dict.fromkeys(table.c.keys(), 0)
        # In order, so that two nodes take their row locks the same way round.
        added = [zeros | dict(zip(zeros, key, strict=False)) | sums[key] for key in sorted(sums)]
        upsert(connection, table, added, _merged)


def _merged(old: Any, new: Any) -> Any:
    return greater(old, new) if old.name.startswith("max_") else old + new


def _hour_of(timestamp: float) -> int:
    return int(timestamp // HOUR * HOUR)


def _add_request(sums: defaultdict[str, float], row: Json) -> None:
    sums["timed_out" if row.get("has_timed_out") else row["outcome"]] += row.get("requests", 1)
    sums["queued"] += row["queue_time"] is not None
    waited = 0
    for step in row.get("steps") or ():
        if "wait" in step:
            sums[f"{step['wait']}_wait"] += step["seconds"]
            waited += step["seconds"]
    sums["max_wait"] = max(sums["max_wait"], waited)


def _add_attempt(backends: _Sums, began: float, step: Json) -> None:
    name, ended = step["backend"], began + step["seconds"]
    for hour in range(_hour_of(began), _hour_of(ended) + 1, HOUR):
        sums = backends[hour, name]
        sums["busy_seconds"] += (min(ended, hour + HOUR) - max(began, hour)) / step["slots"]
        sums["max_memory"] = max(sums["max_memory"], step.get("memory", 0))
    sums = backends[_hour_of(ended), name]
    sums["attempts"] += 1
    sums["failures"] += step["ended"] == "failed"
    if step["tokens"] > 1 and "first_token" in step:
        sums["tokens"] += step["tokens"] - 1
        sums["writing_seconds"] += step["seconds"] - step["first_token"]
    if "cached_tokens" in step:
        sums["prompt_tokens"] += step["prompt_tokens"]
        sums["cached_tokens"] += step["cached_tokens"]


def load_history(connection: sa.Connection, since: int, until: int, settings: Settings) -> Json:
    """Every hour is listed, but only those of a backend in which it worked."""
    by_hour: dict[int, list[Json]] = {hour: [] for hour in range(since, until, HOUR)}
    for row in _rows(connection, hourly_requests, since, until):
        by_hour[row["hour"]].append(row)
    hours = [_of_requests(hour, rows) for hour, rows in by_hour.items()]
    worst = max(hours, key=lambda hour: hour["wait_seconds"])
    return {
        "hours": hours,
        "backends": [
            _of_backend(row, settings) for row in _rows(connection, hourly_backends, since, until)
        ],
        "worst_hour": _shortage(worst, by_hour[worst["hour"]]) if worst["max_wait"] >= 1 else None,
    }


def _rows(connection: sa.Connection, table: sa.Table, since: int, until: int) -> list[Json]:
    query = (
        table.select().where(table.c.hour.between(since, until - 1)).order_by(*table.primary_key)
    )
    names = [f"{name}" for name in table.c.keys()]  # noqa: SIM118
    return [dict(zip(names, row, strict=True)) for row in connection.execute(query)]


def _of_requests(hour: int, models: list[Json]) -> Json:
    waited = sum([row[f"{what}_wait"] for row in models for what in SHORTAGES])
    return {
        "hour": hour,
        **{outcome: int(sum([row[outcome] for row in models])) for outcome in OUTCOMES},
        "wait_seconds": round(waited, 3),
        "mean_wait": _ratio(waited, sum([row["queued"] for row in models])) or 0,
        "max_wait": round(max([row["max_wait"] for row in models], default=0), 3),
    }


def _of_backend(row: Json, settings: Settings) -> Json:
    passed = min(max(time.time() - row["hour"], 1), HOUR)
    return {
        "hour": row["hour"],
        "backend": backend_name(row["backend"], settings),
        "attempts": int(row["attempts"]),
        "failures": int(row["failures"]),
        "busy_share": min(round(row["busy_seconds"] / passed, 4), 1),
        "memory_share": row["max_memory"] or None,
        "tokens_per_second": _ratio(row["tokens"], row["writing_seconds"]),
        "cache_hit_rate": _ratio(row["cached_tokens"], row["prompt_tokens"]),
    }


def _ratio(part: float, whole: float) -> float | None:
    return round(part / whole, 3) if whole else None


def _shortage(hour: Json, models: list[Json]) -> Json:
    waits = ((row[f"{what}_wait"], what, row["model"]) for row in models for what in SHORTAGES)
    _, what, model = max(waits)
    return hour | {"short_of": what, "model": model}


def prune_history(connection: sa.Connection) -> None:
    before = (time.time() // DAY - KEPT_DAYS) * DAY
    for table in (hourly_requests, hourly_backends):
        connection.execute(table.delete().where(table.c.hour < before))
    prune_events(connection, before)
