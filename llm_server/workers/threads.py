"""Worker threads, which are greenlets. One that has ended its job waits for the next, since a new
one must first get memory for its stack from the kernel."""

from collections.abc import Callable

import gevent
from gevent.queue import SimpleQueue

_MOST_IDLE = 64

Work = Callable[[], None]


class Threads:
    def __init__(self) -> None:
        self._due: SimpleQueue[Work] = SimpleQueue()
        self._idle = 0

    def start(self, work: Work) -> None:
        self._due.put(work)
        if self._idle:
            self._idle -= 1
        else:
            gevent.spawn(self._serve)

    def _serve(self) -> None:
        while True:
            self._due.get()()
            if self._idle >= _MOST_IDLE:
                return
            self._idle += 1
