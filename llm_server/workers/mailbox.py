"""Carries events from a request's worker to its handler."""

import time
from collections.abc import Callable, Iterable

import gevent
import gevent.event

from llm_server.events import Event, Working

# Sends events to the client without ever waiting. Returns False if some of it is still unsent.
Shortcut = Callable[[list[Event]], bool]


class Mailbox:
    __slots__ = ("_error", "_events", "_has_events", "_shortcut", "_taken_at", "is_closed")

    def __init__(self) -> None:
        self.is_closed = False
        self._events: list[Event] = []
        self._has_events = gevent.event.Event()
        self._shortcut: Shortcut | None = None
        self._error: Exception | None = None  # of the shortcut's
        self._taken_at = time.monotonic()

    def put(self, events: Iterable[Event]) -> None:
        """This never waits for the handler, so a slow reader cannot hold a slot."""
        was_empty = not self._events
        self._events += events
        if self._shortcut is None:
            self._has_events.set()
        elif was_empty:  # it runs when the worker next waits, so a burst is one write
            gevent.get_hub().loop.run_callback(self._take_shortcut, self._shortcut)

    def close(self, *events: Event) -> None:
        self.is_closed = True
        self.put(events)

    def take(self, shortcut: Shortcut | None = None) -> list[Event]:
        """Waits for events, and returns all that have piled up. Waking the handler is a quarter of
        a token's cost. So until the last event, or until the client falls behind, events go through
        `shortcut` instead."""
        if not self._events:
            self._shortcut = shortcut
            self._has_events.wait()
        self._has_events.clear()
        if self._error:
            raise self._error
        return self._pop()

    def delay_keep_alives(self, seconds: float) -> None:
        self._taken_at += seconds

    def quiet_for(self, now: float) -> float:
        return 0 if self._events else now - self._taken_at

    def _take_shortcut(self, shortcut: Shortcut) -> None:
        try:
            is_sent = not self.is_closed and shortcut(self._pop())
        except Exception as problem:  # the event loop could only print it
            is_sent, self._error = False, problem
        if not is_sent:
            self._shortcut = None
            self._events = self._events or [Working()]
            self._has_events.set()

    def _pop(self) -> list[Event]:
        events, self._events = self._events, []
        self._taken_at = time.monotonic()
        return events
