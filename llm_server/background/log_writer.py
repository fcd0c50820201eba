"""Moves rows from journals to SQL, and prunes old ones."""

import contextlib
import logging
import time

import gevent
from gevent.lock import Semaphore

from llm_server.accounts.quotas import Quotas
from llm_server.config.live import LiveConfig
from llm_server.database.connection import DatabaseError, DatabaseThread
from llm_server.database.journal import Journal
from llm_server.database.migrations import upgrade_copies
from llm_server.database.request_log import (
    TEXT_COLUMNS,
    forget_old_addresses,
    insert_rows,
    insert_usage,
    prune,
)
from llm_server.database.usage import DAY, day_of, forget_old_activity
from llm_server.generation import Json
from llm_server.queue.connection import QueueUnavailable

log = logging.getLogger(__name__)

_USAGE_BATCH = 500
_PRUNE_PAUSE_SECONDS = 0.02  # lets the other processes' rows in


class LogWriter:
    def __init__(self, config: LiveConfig, journal: Journal, quotas: Quotas) -> None:
        self._config = config
        self._journal = journal
        self._quotas = quotas
        self._database = DatabaseThread(config.settings)
        self._flushing = Semaphore()
        self.is_stuck = False

    def flush(self) -> None:
        """Rows that cannot be written now stay in the journal for the next call."""
        try:
            with self._flushing:
                for rows in self._journal.unwritten():
                    self._write(rows)
                self._count_dropped()
        except DatabaseError as error:
            if not self.is_stuck:
                log.warning("Rows will wait in the journal for the database: %s", error.reason)
            self.is_stuck = True
        else:
            if self.is_stuck:
                log.info("The database is back, and has the rows that waited.")
            self.is_stuck = False

    def recover(self) -> None:
        self._journal.adopt_orphans()
        self.flush()

    def empty_journal(self) -> bool:
        """Returns whether the journal is now free of text and addresses, as an erasure needs."""
        with contextlib.suppress(OSError):
            self._journal.running.forget_senders()
        self.recover()
        self.flush()  # the first may only have finished an older file
        return not self.is_stuck

    def _write(self, rows: list[Json]) -> None:
        try:
            day = day_of(time.time())
            self._quotas.written(rows, self._database.run(insert_rows, rows), day)
        except DatabaseError as error:
            if not error.blames_data:
                raise
            self._write_apart(rows, error.reason)
        except (KeyError, TypeError, OverflowError) as error:  # it would block the journal for ever
            self._write_apart(rows, repr(error))
        with contextlib.suppress(QueueUnavailable):  # the heartbeat tries again
            self._quotas.settle()

    def _count_dropped(self) -> None:
        dropped = self._journal.dropped
        while rows := dropped[:_USAGE_BATCH]:
            self._write_usage(rows)
            del dropped[: len(rows)]

    def _write_usage(self, rows: list[Json]) -> None:
        try:
            day = day_of(time.time())
            self._quotas.written(rows, self._database.run(insert_usage, rows), day)
        except DatabaseError as error:
            if not error.blames_data:
                raise
            log.error("Dropped the usage of %d requests: %s", len(rows), error.reason)

    def _write_apart(self, rows: list[Json], reason: str) -> None:
        """One row that the database will not take must not cost the others."""
        if len(rows) > 1:
            for row in rows:
                self._write([row])
        elif any(rows[0].get(column) for column in TEXT_COLUMNS):
            log.error("Storing request %s without text: %s", rows[0]["request_id"], reason)
            self._write([rows[0] | dict.fromkeys(TEXT_COLUMNS)])
        else:
            log.error("Dropped the row of request %s: %s", rows[0]["request_id"], reason)
            self._keep_usage(rows[0])

    def _keep_usage(self, row: Json) -> None:
        """The quotas have counted this request, so the reports must count it too."""
        with contextlib.suppress(KeyError, TypeError, OverflowError):
            if row["charged"]:
                self._write_usage([row])

    def forget_old_addresses(self) -> None:
        if days := self._config.settings.log_retention_days:
            with contextlib.suppress(DatabaseError):
                self._database.run(forget_old_addresses, time.time() - days * DAY)
            with contextlib.suppress(OSError):
                for copy in upgrade_copies(self._config.settings):
                    if copy.stat().st_mtime < time.time() - days * DAY:  # all its rows are too old
                        copy.unlink()

    def prune(self) -> None:
        with contextlib.suppress(DatabaseError):  # `flush` reports an outage
            self._database.run(forget_old_activity)
            while days := self._config.settings.log_retention_days:
                if not self._database.run(prune, time.time() - days * DAY):
                    break
                gevent.sleep(_PRUNE_PAUSE_SECONDS)
