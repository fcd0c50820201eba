"""The released Job, which had in itself what is now in its place, attempts, mailbox and waits."""

import time
from collections.abc import Callable
from inspect import Parameter, Signature
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from llm_server.compat.replies import Event, new_events, old_event
from llm_server.events import Working

Shortcut = Callable[[list[Event]], bool]

_REQUIRED = 4
_FIELDS = (
    *("api", "caller", "url", "headers", "id", "received", "generation", "model", "genkey"),
    *("heartbeat", "reply", "cancellation", "ended", "position", "expected_start"),
    *("estimated_wait", "queue_time", "started", "backend_label", "backend_url"),
    *("backend_status", "deadline"),
)
_CALL = Signature(
    [
        Parameter(
            name,
            Parameter.POSITIONAL_OR_KEYWORD,
            default=None if at > _REQUIRED else Parameter.empty,
        )
        for at, name in enumerate(("self", *_FIELDS))
    ]
)


def _within(path: str) -> Any:
    owner, _, name = path.rpartition(".")
    return property(attrgetter(path), lambda job, it: setattr(attrgetter(owner)(job), name, it))


def _of_attempt(which: int, path: str, otherwise: object = None) -> Any:
    field = _within(f"attempt.{path}")

    def read(job: Any) -> Any:
        return attrgetter(path)(job.attempts[which]) if job.attempts else otherwise

    def write(job: Any, value: object) -> None:
        if not job.attempts:
            backend = SimpleNamespace(id="", label="", settings=SimpleNamespace(address=None))
            job.attempts.append(
                SimpleNamespace(began=time.monotonic(), status=None, backend=backend)
            )
        field.fset(SimpleNamespace(attempt=job.attempts[which]), value)

    return property(read, write)


def _old(events: list[Any]) -> list[Event]:
    return [*filter(None, map(old_event, events))] or [Working()]


class OldJob:
    generation = property(attrgetter("task"), lambda job, it: setattr(job, "task", it))
    cancellation = _within("waits.cancellation")
    deadline = _within("waits.deadline")
    ended = _within("mailbox.is_closed")
    position = _within("place.position")
    expected_start = _within("place.expected_start")
    estimated_wait = _within("place.estimated_wait")
    queue_time = _within("place.waited")
    started = _of_attempt(0, "began")
    backend_label = _of_attempt(-1, "backend.label", "")
    backend_url = _of_attempt(-1, "backend.settings.address")
    backend_status = _of_attempt(-1, "status")

    def __init__(self: Any, *values: Any, **named: Any) -> None:
        if len(values) == _REQUIRED and not named:
            self._new_init(*values)
            return
        fields = _CALL.bind(self, *values, **named).arguments
        self._new_init(*(fields.pop(name) for name in _FIELDS[:_REQUIRED]))
        for name, value in fields.items():
            if name != "self" and value is not None and value != getattr(self, name):
                setattr(self, name, value)

    vars(__init__)["__signature__"] = _CALL

    def emit(self: Any, event: Event) -> None:
        if events := new_events(event):
            self.mailbox.put(events)

    def end(self: Any, event: Event) -> None:
        self.mailbox.close(*new_events(event))

    def take_events(self: Any, shortcut: Shortcut | None = None) -> list[Event]:
        return _old(self.mailbox.take(shortcut and (lambda events: shortcut(_old(events)))))

    def interruptible(self: Any) -> Any:
        return self.waits
