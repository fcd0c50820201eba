"""Ends a worker's wait when its request is cancelled or paused, or its engine is overdue."""

import math
import time
from collections.abc import Callable

import gevent
from greenlet import getcurrent, greenlet

from llm_server.errors import ServerError


class Interrupted(BaseException):
    """This is thrown into a worker. It is no Exception, so that no library catches it."""


class Preemption(Interrupted):
    """The reply is to make way for another, and go on later."""


class CancelScope:
    """Inside this block a wait raises the cancellation, or TimeoutError after the deadline. Calls
    to Redis never stand in such a block, so the worker always knows what it holds."""

    __slots__ = ("_waiting", "cancellation", "deadline")

    def __init__(self) -> None:
        self.cancellation: ServerError | None = None
        self.deadline = math.inf  # the worker sets it, for as long as the block lasts
        self._waiting: greenlet | None = None

    def __enter__(self) -> None:
        if self.cancellation:
            raise self.cancellation
        self._waiting = getcurrent()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._waiting, self.deadline = None, math.inf
        if kind is Interrupted:
            raise self.cancellation or TimeoutError from None

    def cancel(self, reason: ServerError) -> None:
        if self.cancellation is None:
            self.cancellation = reason
            gevent.get_hub().loop.run_callback(self._interrupt)

    def pause_if(self, may_pause: Callable[[], bool]) -> None:
        """`may_pause` is called at the last moment, since a token may arrive first."""
        gevent.get_hub().loop.run_callback(self._pause, may_pause)

    def _pause(self, may_pause: Callable[[], bool]) -> None:
        if (worker := self._waiting) is not None and may_pause():
            self._waiting = None
            worker.throw(Preemption())

    def check_deadline(self, now: float) -> None:
        if now > self.deadline:
            gevent.get_hub().loop.run_callback(self._interrupt)

    def _interrupt(self) -> None:
        worker = self._waiting
        if worker is not None and (self.cancellation or time.monotonic() > self.deadline):
            self._waiting = None
            worker.throw(Interrupted())
