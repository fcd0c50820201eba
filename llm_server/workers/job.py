"""One request in progress: the meeting point of its handler and its inference worker."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import gevent
import gevent.event
from greenlet import getcurrent, greenlet

from llm_server.accounts.caller import Caller
from llm_server.errors import InternalError, ServerError
from llm_server.generation import Event, Failed, Finished, Generation, Queued, Working
from llm_server.text.reply import Reply

log = logging.getLogger(__name__)

# Sends events to the client without ever waiting. Returns False if some of it is still unsent.
Shortcut = Callable[[list[Event]], bool]


class Interrupted(BaseException):
    """Thrown into a worker. Not an Exception, so that no library takes it for its own."""


def _new_id() -> str:
    """Ordered by time, so that the database appends to its index."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(7).hex()}"


@dataclass(slots=True, eq=False)
class Job:
    api: str
    caller: Caller
    url: str
    headers: dict[str, str]
    id: str = field(default_factory=_new_id)
    received: float = field(default_factory=time.time)
    generation: Generation = field(default_factory=Generation)
    model: str = ""  # set once it is known to be one of ours
    genkey: str = ""  # by which its own client may check on it or abort it
    heartbeat: float | None = None  # seconds between keep-alives; None for a blocking reply

    reply: Reply | None = None
    cancellation: ServerError | None = None
    ended: bool = False
    position: int = 0  # in the queue; 0 when not waiting
    expected_start: float = 0
    estimated_wait: float = 0  # at admission
    queue_time: float | None = None
    started: float | None = None
    backend_label: str = ""
    backend_url: str | None = None
    backend_status: int | None = None
    deadline: float = math.inf  # for the engine's next token

    _events: list[Event] = field(default_factory=list)
    _has_events: gevent.event.Event = field(default_factory=gevent.event.Event)
    _shortcut: Shortcut | None = None
    _last_heard: float = field(default_factory=time.monotonic)
    _blocked_worker: greenlet | None = None

    def emit(self, event: Event) -> None:
        """Never waits for the handler, so a slow reader cannot hold a slot."""
        self._events.append(event)
        if self._shortcut is None:
            self._has_events.set()
        elif len(self._events) == 1:  # it runs when the worker next waits, so a burst is one write
            gevent.get_hub().loop.run_callback(self._take_shortcut, self._shortcut)

    def end(self, event: Finished | Failed) -> None:
        self.ended = True
        self.emit(event)

    def take_events(self, shortcut: Shortcut | None = None) -> list[Event]:
        """Wait for events, then return all that have piled up.

        Waking the handler is a quarter of a token's cost. So until the last event, or until the
        client falls behind, events go through `shortcut` instead, and this goes on waiting.
        """
        if not self._events:
            self._shortcut = shortcut
            self._has_events.wait()
        self._has_events.clear()
        return self._pop_events()

    def _take_shortcut(self, shortcut: Shortcut) -> None:
        if self.ended or not shortcut(self._pop_events()):
            self._shortcut = None
            self._events = self._events or [Working()]
            self._has_events.set()

    def _pop_events(self) -> list[Event]:
        events, self._events = self._events, []
        self._last_heard = time.monotonic()
        return events

    def cancel(self, reason: ServerError) -> None:
        if self.cancellation is None and not self.ended:
            self.cancellation = reason
            gevent.get_hub().loop.run_callback(self._interrupt)

    def tick(self, now: float) -> None:
        """Called several times a second, in place of a timer for every token."""
        if now > self.deadline:
            gevent.get_hub().loop.run_callback(self._interrupt)
        if self.heartbeat and now - self._last_heard >= self.heartbeat and not self._events:
            wait = max(self.expected_start - now, 0)
            self.emit(Queued(self.position, wait) if self.position else Working())

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Marks a wait that a cancellation or the deadline ends. Calls to Redis never stand in one,
        so the worker always knows what it holds. A missed deadline raises TimeoutError."""
        if self.cancellation:
            raise self.cancellation
        self._blocked_worker = getcurrent()
        try:
            yield
        except Interrupted:
            raise self.cancellation or TimeoutError from None
        finally:
            self._blocked_worker = None
            self.deadline = math.inf

    def _interrupt(self) -> None:
        worker = self._blocked_worker
        if worker is not None and (self.cancellation or time.monotonic() > self.deadline):
            self._blocked_worker = None
            worker.throw(Interrupted())


def as_server_error(problem: Exception, job: Job) -> ServerError:
    """A mistake of ours must still end its request properly."""
    if isinstance(problem, ServerError):
        # Its frames would tie the request's text into a cycle, which only the collector frees.
        problem.__traceback__ = problem.__context__ = None
        return problem
    log.error("Request %s failed.", job.id, exc_info=problem)
    return InternalError()
