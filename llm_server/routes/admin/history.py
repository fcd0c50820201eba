"""A day or a week by the hour, as plain data and as CSV."""

from datetime import UTC, date, datetime, timedelta
from typing import Literal

from flask import Response
from pydantic import BaseModel, ConfigDict, Field

from llm_server.database.events import load_events
from llm_server.database.history import OUTCOMES, load_history
from llm_server.database.reports import Day
from llm_server.database.usage import DAY
from llm_server.generation import Json
from llm_server.routes.admin.actions import csv_response
from llm_server.routes.http.context import services
from llm_server.text.csv_export import as_csv

_COLUMNS = {
    "hours": ("hour", *OUTCOMES, "wait_seconds", "mean_wait", "max_wait"),
    "backends": (
        *("hour", "backend", "attempts", "failures"),
        *("busy_share", "memory_share", "tokens_per_second", "cache_hit_rate"),
    ),
    "events": ("timestamp", "kind", "subject", "text"),
}
_SHORTAGES = {
    "slot": "All slots of {} were taken.",
    "memory": "The backends of {} were short of memory.",
    "load": "{} had to wait for its turn to be loaded.",
    "backend": "No backend of {} was working.",
}


class HistoryFilter(BaseModel):
    """The period is the `days` up to `until`, in UTC."""

    model_config = ConfigDict(extra="forbid")

    until: Day = Field(
        default_factory=lambda: datetime.now(UTC).date(), ge=date(2020, 1, 1), le=date(3000, 1, 1)
    )
    days: int = Field(1, ge=1, le=7)
    format: Literal["json", "csv"] = "json"
    table: Literal["hours", "backends", "events"] = "hours"  # which a CSV file holds

    @property
    def since(self) -> date:
        return self.until - timedelta(self.days - 1)


def history(wanted: HistoryFilter) -> Json:
    start = (wanted.since - date(1970, 1, 1)).days * DAY
    period, database = (start, start + wanted.days * DAY), services().database
    figures = database.run(load_history, *period, services().settings)
    return {
        "since": str(wanted.since),
        "until": str(wanted.until),
        "summary": _summary(figures["worst_hour"]),
        **figures,
        "events": database.run(load_events, *period, services().settings),
    }


def _summary(worst: Json | None) -> str:
    if not worst:
        return "Nobody waited in the queue for as long as a second."
    began = datetime.fromtimestamp(worst["hour"], UTC)
    when = f"on {began:%Y-%m-%d} from {began:%H}:00 to {began.hour + 1:02}:00 UTC"
    waits = f"{worst['mean_wait']:.1f} s on average and {worst['max_wait']:.1f} s at most"
    lost = f", and {worst['timed_out']:,} timed out" if worst["timed_out"] else ""
    cause = _SHORTAGES[worst["short_of"]].format(worst["model"])
    return f"Members waited longest {when}: {waits}{lost}. {cause}"


def history_csv(wanted: HistoryFilter) -> Response:
    columns = _COLUMNS[wanted.table]
    rows = (
        row
        | {columns[0]: datetime.fromtimestamp(row[columns[0]], UTC).isoformat(timespec="seconds")}
        for row in history(wanted)[wanted.table]
    )
    return csv_response(as_csv(columns, rows), f"{wanted.table}-{wanted.since}-to-{wanted.until}")
