"""A day or a week by the hour, as charts."""

from collections import Counter
from datetime import timedelta

from flask import Response

from llm_server.errors import InvalidRequest
from llm_server.generation import Json
from llm_server.routes.admin import actions
from llm_server.routes.admin.history import HistoryFilter, history, history_csv
from llm_server.routes.http.body import validated
from llm_server.routes.pages.admin.form_responses import reworded
from llm_server.routes.pages.admin.login import blueprint
from llm_server.routes.pages.rendering import page

_MAX_CHARTED = 10


@blueprint.get("/history", endpoint="history")
def history_page() -> Response:
    try:
        wanted, error = validated(HistoryFilter, actions.query()), None
    except InvalidRequest as refusal:
        wanted, error = validated(HistoryFilter, {}), reworded(refusal, {"until": "Last day"})
    if wanted.format == "csv":
        return history_csv(wanted)
    report, step = history(wanted), timedelta(wanted.days)
    busy: Counter[str] = Counter()
    for row in report["backends"]:
        busy[row["backend"]] += row["busy_share"]
    return page(
        "admin/history.html",
        error,
        report=report,
        days=wanted.days,
        earlier=wanted.until - step,
        later=wanted.until + step,
        backends={name: _hours_of(name, report) for name, _ in busy.most_common(_MAX_CHARTED)},
        uncharted=max(len(busy) - _MAX_CHARTED, 0),
    )


def _hours_of(backend: str, report: Json) -> list[Json]:
    worked = {row["hour"]: row for row in report["backends"] if row["backend"] == backend}
    return [worked.get(hour["hour"], {}) for hour in report["hours"]]
