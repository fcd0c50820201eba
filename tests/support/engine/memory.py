"""Which models a swapping engine holds."""

import contextlib
import threading
import time
from dataclasses import dataclass

from tests.support.engine.script import WATCH_SECONDS
from tests.support.engine.wire import CallerLeft


@dataclass
class Resident:
    context: int
    ready_at: float
    users: int = 0
    evicted: bool = False

    @property
    def is_ready(self):
        return time.monotonic() >= self.ready_at


class Memory:
    def __init__(self):
        self.loads = []
        self._residents = {}  # by name, the longest unused first
        self._line = []  # Ollama takes requests in order, so a swap holds up all behind it
        self._lock = threading.Lock()

    @property
    def residents(self):
        with self._lock:
            return dict(self._residents)

    @property
    def loaded(self):
        return {name: resident for name, resident in self.residents.items() if resident.is_ready}

    def unload(self, name):
        with self._lock:
            self._residents.pop(name, None)

    @contextlib.contextmanager
    def use(self, name, context, connection, *, room, delay, evicts_busy=False):
        """Hold a model, loading it if need be. Another context makes it load again."""
        turn = object()
        self._line.append(turn)
        try:
            while not (
                resident := self._line[0] is turn
                and self._claim(name, context, room, delay, evicts_busy)
            ):
                _wait(connection)
        finally:
            self._line.remove(turn)
        try:
            while not (resident.is_ready or resident.evicted):
                _wait(connection)
            yield resident
        finally:
            with self._lock:
                resident.users -= 1

    def _claim(self, name, context, room, delay, evicts_busy):
        with self._lock:
            residents = self._residents
            if name not in residents or residents[name].context != context:
                if name in residents or len(residents) >= room:
                    leaving = name if name in residents else next(iter(residents))
                    if residents[leaving].users and not evicts_busy:
                        return None
                    residents.pop(leaving).evicted = True
                residents[name] = Resident(context, time.monotonic() + delay)
                self.loads.append(name)
            resident = residents[name] = residents.pop(name)
            resident.users += 1
            return resident


def _wait(connection):
    if connection.caller_left():
        raise CallerLeft
    time.sleep(WATCH_SECONDS)
