"""Ends a worker's wait when its request is cancelled or its engine is overdue."""

import math
import time

import gevent
from greenlet import getcurrent, greenlet

from llm_server.errors import ServerError


class Interrupted(BaseException):
    """Thrown into a worker. Not an Exception, so that no library takes it for its own."""


class Interruptible:
    """`with` this, a wait raises the cancellation, or TimeoutError once the deadline has passed.

    Calls to Redis never stand in such a block, so the worker always knows what it holds.
    """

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

    def check_deadline(self, now: float) -> None:
        if now > self.deadline:
            gevent.get_hub().loop.run_callback(self._interrupt)

    def _interrupt(self) -> None:
        worker = self._waiting
        if worker is not None and (self.cancellation or time.monotonic() > self.deadline):
            self._waiting = None
            worker.throw(Interrupted())
