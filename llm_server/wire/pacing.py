"""When a reply is read. Waking up for a token costs several times what the token does, so a busy
process reads a few at a time.

Whoever reads a reply enters a `Pace`, and the connection that carries it finds that here. No engine
has to pass it on.
"""

import time
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import gevent
from gevent.hub import Waiter

MANY_STREAMS = 48
SEVERAL_REPLIES = 2
RARE_SECONDS = 0.5
RARE_BYTES = 1 << 15

_LONGEST_HOLD_SECONDS = 0.045
_BEAT_SECONDS = 0.01  # holds end on these, so that one turn of the event loop serves many
_QUICK_SECONDS = 0.05  # holding a slower stream would gather nothing

_running: set["Pace"] = set()
_waiting: dict[int, list[Any]] = {}  # by beat
_current: ContextVar["Pace | None"] = ContextVar("pace", default=None)


@dataclass(slots=True, eq=False)
class Pace:
    is_watched: bool = False  # somebody sees the tokens as they come
    needs_only_end: bool = False  # nobody does, and it is the engine that decides where to stop
    most_joined: int = 0  # chunks that may be handled together with their neighbours
    is_flowing: bool = False  # from its first token until its last
    is_gathering: bool = False  # nobody gains by hearing of each chunk alone
    lateness: float = 0  # with which the last bytes were probably read
    _read_at: float = 0

    def __enter__(self) -> None:
        self.is_gathering = not self.is_watched
        _running.add(self)
        _current.set(self)

    def __exit__(self, *_: object) -> None:
        _running.remove(self)
        _current.set(None)

    def hold(self) -> bool:
        """Returns whether it has waited, so that there is probably something to read."""
        if not self.is_watched:
            return False
        now = time.monotonic()
        is_quick, self._read_at = now - self._read_at < _QUICK_SECONDS, now
        self.is_gathering = is_quick and self.is_flowing and len(_running) >= MANY_STREAMS
        if not self.is_gathering:
            self.lateness = 0
            return False
        beat = int((now + _LONGEST_HOLD_SECONDS) / _BEAT_SECONDS)
        seconds = beat * _BEAT_SECONDS - now
        self.lateness = seconds / 2
        _wait_for(beat, seconds)
        return True

    @property
    def wants_closing(self) -> bool:
        """An engine that closes the connection wakes us at the reply's end, however rarely we
        read. That takes a new connection for the next, which a quiet process is spared."""
        return self.needs_only_end and len(_running) >= SEVERAL_REPLIES


def _wait_for(beat: int, seconds: float) -> None:
    """On one timer with all the others."""
    if (waiters := _waiting.get(beat)) is None:
        _waiting[beat] = waiters = []
        timer = gevent.get_hub().loop.timer(seconds)
        timer.start(_wake, beat, timer, update=True)
    waiter: Waiter[None] = Waiter()
    waiters.append(waiter)
    waiter.get()


def _wake(beat: int, timer: Any) -> None:
    timer.close()
    for waiter in _waiting.pop(beat):
        waiter.switch(None)


def current_pace() -> Pace:
    return _current.get() or Pace()
