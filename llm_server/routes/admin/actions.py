"""An admin's reports and changes, as plain data."""

import logging
import time
from collections.abc import Iterable
from operator import itemgetter

from flask import g, request
from pydantic import BaseModel, Field

from llm_server.database import browsing
from llm_server.database.drains import set_drained
from llm_server.database.keys import KeyChanges, edit_key, issue_key, load_keys
from llm_server.database.sessions import end_sessions_of, may_administer
from llm_server.database.usage import DAY, Totals, day_of, key_totals, usage_report
from llm_server.errors import NotFound
from llm_server.generation import Json
from llm_server.routes.http.body import validated
from llm_server.routes.http.context import services

log = logging.getLogger(__name__)

_MOST_LIVE = 200
_NO_USE = (("requests", 0), ("prompt_tokens", 0), ("response_tokens", 0))


class Period(BaseModel):
    days: int = Field(30, ge=1, le=366)


def query() -> dict[str, str]:
    """The URL's parameters, without those that a form left empty."""
    return {name: text for name, value in request.args.items() if (text := value.strip())}


def live() -> Json:
    """The counts are of all requests, and the list is of the first in line."""
    found = services().switchboard.ask({"list": True})
    found.sort(key=itemgetter("position", "id"))
    survey = services().stats.survey()
    return {
        "processing": survey.processing,
        "queued": survey.waiting.total(),
        "requests": found[:_MOST_LIVE],
    }


def cancel(request_id: str) -> None:
    if not services().switchboard.ask({"cancel": request_id}, first_only=True):
        raise NotFound("That request is no longer waiting or running.")
    _note(f"cancelled request {request_id}")


def backends() -> list[Json]:
    running = services().stats.survey(fresh_seconds=0).running
    return [
        {
            "id": backend.id,
            "name": backend.label,
            "url": backend.settings.address,
            "mode": backend.engine.mode if backend.engine else backend.settings.mode,
            "models": backend.models,
            "state": backend.state,
            "drained": backend.drained,
            "last_error": backend.last_error,
            "slots": backend.slots,
            "processing": running.get(backend.id, 0),
            "tokens_per_second": round(backend.tokens_per_second, 1),
            "prompt_tokens_per_second": round(backend.standing.prompt_tokens_per_second),
            "cache_hit_rate": (rate := backend.standing.cache_hit_rate) and round(rate, 3),
            "slots_are_learned": not backend.known_slots,
            "context_size": max(
                (it.context for it in backend.offers.values() if it.context), default=None
            ),
        }
        for backend in services().cluster.backends.values()
    ]


def drain(reference: str, drained: bool) -> Json:
    """`reference` is a backend's id or its name."""
    backend = next((it for it in backends() if reference in (it["id"], it["name"])), None)
    if not backend:
        raise NotFound("No backend has that name.")
    services().database.run(set_drained, backend["id"], drained)
    _announce()
    _note(f"{'drained' if drained else 'resumed'} {backend['name']}")
    return next((it for it in backends() if it["id"] == backend["id"]), backend)


def keys() -> list[Json]:
    database = services().database
    totals = database.run(key_totals)
    found = database.run(load_keys).values()
    return [key.describe() | totals.get(key.id, Totals())._asdict() for key in found]


def key_names() -> dict[str, str]:
    return {key.id: key.name for key in services().database.run(load_keys).values()}


def one_key(key_id: str) -> Json:
    database = services().database
    for key in database.run(load_keys).values():
        if key.id == key_id:
            totals = database.run(key_totals, [key.id]).get(key.id, Totals())
            return key.describe() | totals._asdict()
    raise NotFound("No key has that id.")


def create_key(changes: KeyChanges) -> Json:
    """The only time that the key itself is shown."""
    secret, key = services().database.run(issue_key, changes)
    _announce()
    _note(f"issued key {key.id}")
    return {"token": secret, **key.describe(), **Totals()._asdict()}


def change_key(key_id: str, changes: KeyChanges) -> Json:
    key = services().database.run(edit_key, key_id, changes)
    if not may_administer(key):  # now, so that restoring the key restores no cookie
        services().database.run(end_sessions_of, key.id)
    _announce()
    _note(f"{'revoked' if changes.revoked else 'changed'} key {key.id}")
    return one_key(key.id)


def usage() -> Json:
    days, database = validated(Period, query()).days, services().database
    start = (time.time() // DAY - days + 1) * DAY
    used = {by: database.run(usage_report, [by], day_of(start)) for by in ("day", "model", "key")}
    every_day = (day_of(start + number * DAY) for number in range(days))
    idle = {day: {"day": day, **dict(_NO_USE)} for day in every_day}
    return {
        "days": days,
        "by_day": list((idle | {row["day"]: row for row in used["day"]}).values()),
        "by_model": _largest_first(used["model"]),
        "by_key": _largest_first(used["key"]),
        "timings": database.run(browsing.timings, start),
    }


def _largest_first(rows: Iterable[Json]) -> list[Json]:
    return sorted(rows, key=lambda row: -row["prompt_tokens"] - row["response_tokens"])


def requests() -> Json:
    return services().database.run(browsing.list_requests, validated(browsing.LogFilter, query()))


def one_request(request_id: str) -> Json:
    return services().database.run(browsing.load_request, request_id)


def _announce() -> None:
    if not services().switchboard.announce_change():
        log.warning("Not every process has confirmed a change. They follow within five seconds.")


def _note(deed: str) -> None:
    log.info("Admin %s %s.", g.admin.id, deed)
