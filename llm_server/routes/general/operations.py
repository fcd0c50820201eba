"""Health, figures, metrics, and a key holder's own usage."""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NotRequired, get_type_hints

from flask import Blueprint, Response, request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import create_model
from typing_extensions import TypedDict

from llm_server.cluster.backend import Backend
from llm_server.database import keys
from llm_server.database.connection import DatabaseError
from llm_server.database.credits import credit_of
from llm_server.database.usage import DAY, day_of, lent_by, usage_report
from llm_server.generation import Json
from llm_server.metrics import Gauge
from llm_server.queue.priority_queue import Use
from llm_server.routes.description import JSON, TEXT, Dialect, Operation
from llm_server.routes.http.callers import known_caller, optional_caller
from llm_server.routes.http.context import json_response, services

blueprint = Blueprint("operations", __name__)

_USAGE_DAYS = 30


@blueprint.get("/health")
def health() -> Response:
    """200 when a request could be served, else 503 with the reason."""
    # In maintenance a load balancer should go on sending members here, to hear the message.
    is_wanted = services().access.maintenance is not None and not services().jobs.closed
    if not is_wanted and (problem := services().stats.problem()):
        return json_response({"status": "unavailable", "reason": problem}, 503)
    return json_response({"status": "ok"})


@blueprint.get("/health/live")
def liveness() -> Response:
    """200 while this server runs, whatever the state of its engines."""
    return json_response({"status": "ok"})


@blueprint.get("/stats")
def stats() -> Response:
    """The queue and each model's figures."""
    return json_response(
        services().stats.figures(optional_caller(request.environ, services()).client)
    )


@blueprint.get("/usage")
def usage() -> Response:
    """The calling key's limits, what it has used, and what is left."""
    key = known_caller(request.environ, services(), required=True).key
    assert key, "it was required"
    since = day_of(time.time() - _USAGE_DAYS * DAY)
    report, lent, credit = [], None, None
    # A key that may be in other hands sees only its own use, and what is left for it.
    whose: Json = {"key_id": key.id} if key.is_restricted else {"member": key.member}
    with contextlib.suppress(DatabaseError):  # the limits hold meanwhile, so they are still told
        report = services().database.run(usage_report, ("day", "model"), since, **whose)
        credit = services().database.run(credit_of, key.member)
        lent = (
            services().database.run(lent_by, key.member, since)
            if key.lender or credit.earned
            else None
        )
    use = services().quotas.use_of(key.member)
    left = _left_of(key, use)
    if key.own:
        use = services().quotas.use_of(key.id)
        left = {name: _least(left[name], own) for name, own in _left_of(key.own, use).items()}
    return json_response(
        {
            "key": key.at_its_tightest().describe(),
            "used": {"uses": use.uses, "tokens_today": use.tokens_today},
            "in_progress": {"uses": use.running, "tokens_today": use.tokens_set_aside},
            "remaining": left,
            "renews_at": (time.time() // DAY + 1) * DAY,
            "usage": report,
            "lent": lent,
            "credit": credit.describe() if credit and lent else None,
        }
    )


def _left_of(limits: keys.Key | keys.OwnLimits, use: Use) -> dict[str, int | None]:
    return {
        "uses": _left(limits.max_uses, use.uses + use.running),
        "tokens_today": _left(limits.daily_tokens, use.tokens_today + use.tokens_set_aside),
    }


def _least(*counts: int | None) -> int | None:
    return min((count for count in counts if count is not None), default=None)


def _left(limit: int | None, used: int) -> int | None:
    return None if limit is None else max(limit - used, 0)


@blueprint.get("/metrics")
def metrics() -> Response:
    """Prometheus metrics."""
    cluster, snapshot = services().cluster, services().stats.snapshot(fresh_seconds=0)
    backends = cluster.backends.values()
    backlog = services().journal.backlog_bytes()
    depths = {name: snapshot.waiting[name] for name in cluster.models}

    def of_backends(name: str, text: str, figure: Callable[[Backend], float | None]) -> Gauge:
        figures = {backend.label: figure(backend) for backend in backends}
        known = {label: value for label, value in figures.items() if value is not None}
        return Gauge(f"backend_{name}", text, "backend", known)

    def of_memory(name: str, text: str, field: str) -> Gauge:
        return of_backends(name, text, lambda backend: getattr(backend.stats.memory, field, None))

    gauges = [
        Gauge("queue_depth", "Waiting requests, on all nodes.", "model", depths),
        of_backends(
            "up", "1 if the backend is taking requests.", lambda backend: backend.state == "up"
        ),
        of_backends(
            "slots", "Generations that the backend may run at once.", lambda backend: backend.slots
        ),
        of_backends(
            "slots_in_use",
            "Generations that the backend is running, for all nodes.",
            lambda backend: snapshot.running.get(backend.id, 0),
        ),
        of_backends(
            "tokens_per_second",
            "The speed of one reply, at the backend's usual load.",
            lambda backend: backend.stats.tokens_per_second or None,
        ),
        of_backends(
            "prompt_tokens_per_second",
            "The speed at which the backend reads a prompt that it has not cached.",
            lambda backend: backend.stats.prompt_tokens_per_second or None,
        ),
        of_backends(
            "cache_hit_rate",
            "The share of recent prompt tokens that were cached.",
            lambda backend: backend.stats.cache_hit_rate,
        ),
        of_memory("memory_tokens", "The backend's KV memory.", "size"),
        of_memory(
            "memory_tokens_in_use", "What requests and paused sessions hold of it.", "in_use"
        ),
        of_memory("sessions", "Large conversations that hold memory there.", "sessions"),
        of_memory("waiting_for_memory", "Requests that wait for memory there.", "waiting"),
        Gauge("log_backlog_bytes", "Journaled rows that are not yet in SQL.", "", {"": backlog}),
    ]
    return Response(services().metrics.render(gauges), content_type=CONTENT_TYPE_PLAIN_0_0_4)


class Health(TypedDict):
    status: str
    reason: NotRequired[str]


class Queue(TypedDict):
    queued: int
    processing: int
    estimated_wait_sec: float


class ModelFigures(Queue):
    online: bool
    state: str
    lent: bool
    trusted: bool
    paid: bool
    kind: str
    aliases: list[str]
    context_size: int | None
    slots: int
    wait_is_guess: bool
    waiting_for_memory: int
    memory_wait_sec: float
    tokens_per_second: float


class ActiveUsers(TypedDict, total=False):
    last_5_minutes: int
    last_24_hours: int


class Figures(TypedDict):
    online: bool
    reason: str | None
    maintenance: str | None
    lenders: list[str]
    uptime_sec: int
    default_model: str | None
    queue: Queue
    models: dict[str, ModelFigures]
    active_users: ActiveUsers


class Used(TypedDict):
    uses: int
    tokens_today: int


class Remaining(TypedDict):
    uses: int | None
    tokens_today: int | None


class DailyUsage(TypedDict):
    day: str
    model: str
    requests: int
    prompt_tokens: int
    response_tokens: int
    charged_tokens: int


_KEY_FIELDS: dict[str, Any] = get_type_hints(keys.Key) | {
    "state": str,
    "own": dict[str, Any] | None,
}
del _KEY_FIELDS["is_issued"]
Key = create_model("Key", **_KEY_FIELDS)


class OwnUsage(TypedDict):
    key: Key
    used: Used
    in_progress: Used
    remaining: Remaining
    renews_at: float
    usage: list[DailyUsage]
    lent: dict[str, int] | None
    credit: dict[str, int] | None


DIALECT = Dialect(
    blueprint,
    {
        "health": Operation(
            {JSON: Health}, others={503: ("No request could be served now.", JSON, Health)}
        ),
        "liveness": Operation({JSON: Health}),
        "stats": Operation({JSON: Figures}),
        "usage": Operation({JSON: OwnUsage}, (401, 503), needs_key=True),
        "metrics": Operation({TEXT: str}),
    },
)
