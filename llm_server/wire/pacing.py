"""Decides when an engine's stream is read.

Waking up for a token costs several times as much as handling it, so a busy process reads a few
tokens at a time.
"""

import time
from dataclasses import dataclass
from typing import Any

import gevent
from gevent.hub import Waiter

from llm_server.generation import Generation

MANY_STREAMS = 48
SEVERAL_STREAMS = 2
_LONG_REPLY_TOKENS = 64
_MAX_DELAY_SECONDS = 0.045
_TICK_SECONDS = 0.01  # delays end on these, so that one turn of the event loop serves many
_QUICK_SECONDS = 0.05  # delaying a slower stream would gather nothing


class Pacer:
    """Counts a process's open streams, and has the timers that they share."""

    def __init__(self) -> None:
        self.streams = 0
        self._waiters: dict[int, list[Any]] = {}  # by tick

    def pace_of(self, generation: Generation, engine_stops: bool) -> "Pace":
        we_stop = bool(generation.stop) and not engine_stops
        is_long = generation.max_tokens >= _LONG_REPLY_TOKENS
        return Pace(
            self,
            is_live=generation.is_live,
            needs_only_end=is_long and not (generation.is_live or we_stop),
            max_joined=generation.max_tokens if generation.choices == 1 and not we_stop else 0,
            is_batching=not generation.is_live,
        )

    def delay(self, now: float) -> None:
        tick = int((now + _MAX_DELAY_SECONDS) / _TICK_SECONDS)
        if (waiters := self._waiters.get(tick)) is None:
            self._waiters[tick] = waiters = []
            timer = gevent.get_hub().loop.timer(tick * _TICK_SECONDS - now)
            timer.start(self._wake, tick, timer, update=True)
        waiter: Waiter[None] = Waiter()
        waiters.append(waiter)
        waiter.get()

    def _wake(self, tick: int, timer: Any) -> None:
        timer.close()
        for waiter in self._waiters.pop(tick):
            waiter.switch(None)


@dataclass(slots=True)
class Pace:
    """How one stream is read. By default, each chunk is read and handled as it comes."""

    pacer: Pacer
    is_live: bool = False  # somebody sees the tokens as they come
    needs_only_end: bool = False  # nobody does, and the engine decides where to stop
    max_joined: int = 0  # how many chunks may be handled together with their neighbours
    is_batching: bool = False  # nobody gains by hearing of each chunk alone
    is_flowing: bool = False  # true from the first token until the last
    _read_at: float = 0

    def delay_read(self) -> bool:
        """Returns whether it has waited, so that there is probably something to read."""
        if not self.is_live:
            return False
        now = time.monotonic()
        is_quick, self._read_at = now - self._read_at < _QUICK_SECONDS, now
        self.is_batching = is_quick and self.is_flowing and self.pacer.streams >= MANY_STREAMS
        if self.is_batching:
            self.pacer.delay(now)
        return self.is_batching

    @property
    def wants_closing(self) -> bool:
        """An engine that closes the connection wakes us at the reply's end, however rarely we
        read. The next request then needs a new connection, so a quiet process does not ask."""
        return self.needs_only_end and self.pacer.streams + 1 >= SEVERAL_STREAMS
