"""An admin's reports and changes, as plain data."""

import contextlib
import logging
import statistics
from collections import defaultdict
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from functools import partial
from operator import itemgetter

from flask import Response, g, request
from pydantic import BaseModel, Field

from llm_server.accounts import erasing
from llm_server.database import browsing
from llm_server.database.backup import back_up
from llm_server.database.connection import DatabaseError
from llm_server.database.erasure import Subject
from llm_server.database.events import load_troubles
from llm_server.database.keys import (
    seconds_of,
)
from llm_server.database.reports import UsageFilter, report
from llm_server.database.switches import set_drained
from llm_server.database.usage import COUNTS, DAY
from llm_server.errors import NotFound, ServerError
from llm_server.generation import Json
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.rpc import FLUSH, LOANS
from llm_server.routes.http.body import validated
from llm_server.routes.http.context import services
from llm_server.text.csv_export import as_csv

_MAX_LIVE = 200
_MAX_ERRORS = 3
_MAX_DAYS = 3660  # for which idle days are listed


class Period(BaseModel):
    days: int = Field(30, ge=1, le=366)


log = logging.getLogger(__name__)


def announce(deed: str) -> None:
    """Returns once every process obeys."""
    if not services().rpc.announce_change():
        log.warning("Not every process has confirmed a change. They follow within five seconds.")
    note(deed)


def note(deed: str) -> None:
    log.info("Admin %s %s.", g.admin.id, deed)


def query() -> dict[str, str]:
    given = request.args.to_dict() | {"by": ",".join(request.args.getlist("by"))}
    return {name: text for name, value in given.items() if (text := value.strip())}


def live() -> Json:
    """The counts are of all requests, and the list is of the first in line."""
    found = services().rpc.ask({"list": True})
    found.sort(key=itemgetter("position", "id"))
    snapshot = services().stats.snapshot()
    counts = {"processing": snapshot.processing, "queued": snapshot.waiting.total()}
    return counts | {"requests": found[:_MAX_LIVE]}


def cancel(request_id: str) -> None:
    if not services().rpc.ask({"cancel": request_id}, first_only=True):
        raise NotFound("That request is no longer waiting or running.")
    note(f"cancelled request {request_id}")


def backends() -> list[Json]:
    running, troubles = services().stats.snapshot(fresh_seconds=0).running, _troubles()
    speeds = _speeds() if any(running.values()) else {}
    return [
        {
            "id": backend.id,
            "name": backend.label,
            "url": backend.settings.address,
            "mode": backend.engine.mode if backend.engine else backend.settings.mode,
            "models": backend.models,
            "state": backend.state,
            "drained": backend.drained,
            "failing": backend.is_failing,
            "trust": backend.trust,
            "lender": backend.lender or None,
            "is_lent": bool(backend.lender_member),
            "on_probation": not backend.is_proven,
            "tokens_today": backend.taken_today if backend.trust == "paid" else None,
            "last_error": next((event["text"] for event in troubles[backend.label]), None),
            "errors": troubles[backend.label],
            "problem": backend.problem
            and backend.probe_failure
            and backend.probe_failure.in_full(),
            "notice": backend.notice,
            "slots": backend.slots,
            "processing": running.get(backend.id, 0),
            "tokens_per_second": round(
                speeds.get(backend.label, backend.stats.tokens_per_second), 1
            ),
            "prompt_tokens_per_second": round(backend.stats.prompt_tokens_per_second),
            "cache_hit_rate": (rate := backend.stats.cache_hit_rate) and round(rate, 3),
            "memory": backend.stats.memory and backend.stats.memory._asdict(),
            "slots_are_learned": not backend.known_slots,
            "context_size": max(
                (served.context for served in backend.capabilities.values() if served.context),
                default=None,
            ),
        }
        for backend in services().cluster.backends.values()
    ]


def _troubles() -> dict[str, list[Json]]:
    troubles: dict[str, list[Json]] = defaultdict(list)
    database, settings = services().database, services().settings
    with contextlib.suppress(DatabaseError):
        for it in list(services().cluster.backends.values()):
            troubles[it.label] = database.run(load_troubles, it.stored_name, _MAX_ERRORS, settings)
    return troubles


def _speeds() -> dict[str, float]:
    """Returns what the running replies show, by backend. Its average follows only ended ones."""
    speeds = defaultdict(list)
    with contextlib.suppress(ServerError):
        for job in services().rpc.ask({"list": True}):
            if job["tokens_per_second"] is not None:
                speeds[job["backend"]].append(job["tokens_per_second"])
    return {name: statistics.median(each) for name, each in speeds.items()}


def drain(reference: str, drained: bool) -> Json:
    cluster = services().cluster
    backend = next((it for it in cluster.backends.values() if reference in (it.id, it.label)), None)
    if not backend:
        raise NotFound("No backend has that name.")
    now = {backend.id: backend.settings.address} if drained else {}
    services().database.run(set_drained, [backend.id, *cluster.drains_of(backend)], now)
    announce(f"{'drained' if drained else 'resumed'} {backend.label}")
    return next((it for it in backends() if it["id"] == backend.id), {"name": backend.label})


def disconnect(reference: str) -> Json:
    """The lender's replies go on elsewhere. It can start again, unless its key is changed."""
    lenders = services().lenders
    by_label = {backend.label: backend for backend in lenders.backends.values()}
    if not (lent := lenders.backends.get(reference) or by_label.get(reference)):
        raise NotFound("No lent backend has that name.")
    order = {"tunnel": lent.entry.tunnel, "dismiss": "An admin has disconnected it."}
    lenders.relay.send(lent.entry.holder, order)
    with contextlib.suppress(QueueUnavailable):
        services().store.lend(lent.id, lent.entry.tunnel, "", 0, is_new=False)
    services().rpc.ask(LOANS)
    note(f"disconnected {lent.label}")
    return {"disconnected": lent.id}


def erase(subject: Subject) -> Json:
    flush = partial(services().rpc.announce_change, FLUSH)
    erased = erasing.erase(services().database, services().settings, subject, flush)
    whose = "an address" if subject.kind == "address" else f"{subject.kind} {subject.name}"
    note(f"erased the rows of {whose}")
    return erased._asdict()


def backup() -> Json:
    """The copy stays on this node, since the config holds secrets that no admin key may read."""
    settings, config = services().settings, services().config.source.read()
    services().rpc.announce_change(FLUSH)
    folder = settings.data_dir / "backup"
    message = services().database.run(lambda _: back_up(settings, config, folder))
    note("made a backup")
    return {"path": str(folder), "message": message}


def usage(
    filters: Json | None = None,
    also_by: Sequence[str] = ("member", "model", "tier", "backend", "lender"),
) -> Json:
    """`rows` is there if `by` is given. With no dates it is of the last 30 days."""
    wanted, database = usage_filter(query() if filters is None else filters), services().database

    def grouped(*by: str) -> list[Json]:
        return database.run(report, wanted.model_copy(update={"by": by}), services().settings)

    by_day, last = grouped("day"), wanted.last_day
    first = wanted.first_day or (date.fromisoformat(by_day[0]["day"]) if by_day else last)
    days = max((last - first).days + 1, 0)
    every_day = (str(last - timedelta(back)) for back in reversed(range(min(days, _MAX_DAYS))))
    idle = {day: {"day": day, **dict.fromkeys(COUNTS, 0)} for day in every_day}
    start = seconds_of(datetime.combine(first, datetime.min.time()))
    return {
        "days": days,
        "since": str(first),
        "until": str(last),
        "by_day": sorted(
            (idle | {row["day"]: row for row in by_day}).values(), key=itemgetter("day")
        ),
        "by_key": [{k: value for k, value in row.items() if k != "name"} for row in grouped("key")],
        **{f"by_{group}": grouped(group) for group in also_by},
        **({"rows": grouped(*wanted.by)} if wanted.by else {}),
        "timings": database.run(browsing.timings, start, start + days * DAY),
    }


def usage_csv(filters: Json) -> Response:
    wanted = usage_filter({"by": "key"} | filters)
    text = as_csv(wanted.columns, services().database.run(report, wanted, services().settings))
    first = f"{wanted.first_day}-" if wanted.first_day else ""
    return csv_response(text, f"usage-{first}to-{wanted.last_day}")


def csv_response(text: str, name: str) -> Response:
    headers = {
        "Content-Disposition": f'attachment; filename="{name}.csv"',
        "Cache-Control": "no-store",
    }
    return Response(text, headers=headers, content_type="text/csv; charset=utf-8")


def usage_filter(filters: Json) -> UsageFilter:
    has_dates = "since" in filters or "until" in filters
    period = validated(Period, filters).model_dump(exclude_unset=has_dates)
    return validated(UsageFilter, filters | period)


def search_requests(filters: Json) -> Json:
    return services().database.run(
        browsing.list_requests, validated(browsing.LogFilter, filters), services().settings
    )


def one_request(request_id: str) -> Json:
    return services().database.run(browsing.load_request, request_id, services().settings)
