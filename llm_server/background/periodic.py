"""Runs a function again and again, in each process or once among several."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import gevent

log = logging.getLogger(__name__)


class PeriodicTask(NamedTuple):
    name: str
    run: Callable[[], object]
    every: float  # seconds between runs; 0 for a task that does its own waiting
    # Processes that name the same group share the runs. A run too many must then do no harm.
    group: str = ""

    def repeat(self, is_our_turn: "Callable[[PeriodicTask], bool]") -> None:
        while True:
            try:
                if not self.group or is_our_turn(self):
                    self.run()
            except Exception:  # A task that ended here would be missed for the life of the process.
                log.exception("The background task %s failed.", self.name)
                gevent.sleep(1)
            if self.every:
                gevent.sleep(self.every)
