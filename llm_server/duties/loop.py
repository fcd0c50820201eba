"""Runs each duty of the table in a greenlet of its own."""

import logging
from typing import Any

import gevent

from llm_server.duties.table import DUTIES, Crew, Duty
from llm_server.queue.connection import QueueUnavailable

log = logging.getLogger(__name__)


class DutyLoop:
    def __init__(self, crew: Crew, node: str) -> None:
        self._crew = crew
        self._node = node
        self._threads: list[gevent.Greenlet[..., Any]] = []

    def start(self) -> None:
        self._threads = [gevent.spawn(self._repeat, duty) for duty in DUTIES]

    def stop(self) -> None:
        gevent.killall(self._threads)

    def _repeat(self, duty: Duty) -> None:
        while True:
            try:
                if self._is_our_turn(duty):
                    duty.run(self._crew)
            except Exception:  # a duty that ended here would be missed for the life of the process
                log.exception("The duty %s failed.", duty.name)
                gevent.sleep(1)
            if duty.every:
                gevent.sleep(duty.every)

    def _is_our_turn(self, duty: Duty) -> bool:
        """There is no leader: whoever asks first in each period runs it. Without Redis, all do."""
        dispatcher = self._crew.dispatcher
        if duty.once_per == "process" or not dispatcher.connected.is_set():
            return True
        among = self._node if duty.once_per == "node" else "all"
        try:
            return not dispatcher.queue.throttle(f"duty:{duty.name}:{among}", 1, int(duty.every))
        except QueueUnavailable:
            return True
