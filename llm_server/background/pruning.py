"""Deletes what is older than `log_retention_days`, in steps that fit a nearly full disk."""

import contextlib
import logging
import time
from collections.abc import Callable

import gevent

from llm_server.config.live import LiveConfig
from llm_server.database import pieces
from llm_server.database.connection import DatabaseError, DatabaseThread
from llm_server.database.disk import DiskSpace
from llm_server.database.erasure import Subject, begin_erasure, empty_write_ahead_log
from llm_server.database.history import prune_history
from llm_server.database.migrations import upgrade_copies
from llm_server.database.request_log import forget_old_addresses, prune
from llm_server.database.usage import DAY, forget_old_activity

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.02  # lets the other processes' rows in
# A sweep reads a whole day's manifests, so it rests for this many times as long.
_SWEEP_RARITY = 20


class Pruner:
    def __init__(
        self,
        config: LiveConfig,
        database: DatabaseThread,
        disk: DiskSpace,
        empty_journals: Callable[[], bool],
    ) -> None:
        self.problem: str | None = None  # why the last pruning failed
        self._config = config
        self._database = database
        self._disk = disk
        self._empty_journals = empty_journals
        self._next_sweep = 0.0

    def prune(self) -> None:
        try:
            self._make_room()
            while (days := self._config.settings.log_retention_days) and self._database.run(
                prune, time.time() - days * DAY
            ):
                self._make_room()
            self._sweep()
            self._database.run(forget_old_activity)
        except DatabaseError as error:
            if not self.problem and self._config.settings.log_retention_days:
                log.error("Old rows cannot be pruned: %s", error.reason)
                self.problem = error.reason
        else:
            self.problem = None

    def _make_room(self) -> None:
        if self._disk.is_low and not self._config.settings.mysql:
            self._database.run(empty_write_ahead_log)
        gevent.sleep(_PAUSE_SECONDS)

    def _sweep(self) -> None:
        began = time.monotonic()
        if began < self._next_sweep or not (stale := self._database.run(pieces.load_stale)):
            return
        if any(map(pieces.is_open, stale)):  # An erasure of nothing ends every scope.
            self._database.run(begin_erasure, Subject("request", ""))
            if not self._empty_journals():
                return
        pieces.sweep(self._database, stale, self._make_room)
        self._next_sweep = time.monotonic() + min(_SWEEP_RARITY * (time.monotonic() - began), 600)

    def prune_hourly(self) -> None:
        with contextlib.suppress(DatabaseError):
            self._database.run(pieces.drop_orphans)
            self._database.run(prune_history)
        if days := self._config.settings.log_retention_days:
            with contextlib.suppress(DatabaseError):
                self._database.run(forget_old_addresses, time.time() - days * DAY)
            with contextlib.suppress(OSError):
                for copy in upgrade_copies(self._config.settings):
                    if copy.stat().st_mtime < time.time() - days * DAY:  # all its rows are too old
                        copy.unlink()
