"""Moves rows from journals to SQL."""

import contextlib
import logging
import time

from gevent.lock import Semaphore

from llm_server.accounts.quotas import Quotas
from llm_server.config.live import LiveConfig
from llm_server.database.connection import DatabaseError, DatabaseThread
from llm_server.database.disk import reusable_bytes
from llm_server.database.journal import Journal
from llm_server.database.request_log import (
    TEXT_COLUMNS,
    insert_rows,
    insert_usage,
    without_text,
)
from llm_server.database.usage import added_up, day_of
from llm_server.generation import Json
from llm_server.queue.connection import QueueUnavailable
from llm_server.workers.recorder import Recorder

log = logging.getLogger(__name__)

_USAGE_BATCH = 500
_MAX_DROPPED = 1000  # Beyond this many, those of one caller and model are added up.


class LogWriter:
    def __init__(
        self, config: LiveConfig, journal: Journal, quotas: Quotas, recorder: Recorder
    ) -> None:
        self._long_texts, self._disk = recorder.long_texts, recorder.disk
        self._journal = journal
        self._quotas = quotas
        self.database = DatabaseThread(config.settings)
        self._flushing = Semaphore()
        self._reusable = self._folded = 0
        self.is_stuck = False

    def flush(self) -> None:
        """Rows that cannot be written now stay in the journal for the next call."""
        try:
            with self._flushing:
                self._disk.check(self._reusable)
                self._reusable = (
                    self.database.run(reusable_bytes) if self._disk.is_low or self._reusable else 0
                )
                for rows in self._journal.unwritten():
                    self._write(rows)
                self._count_dropped()
        except DatabaseError as error:
            if not self.is_stuck:
                log.warning("Rows will wait in the journal for the database: %s", error.reason)
            self.is_stuck = True
            self._fold_dropped()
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
            self._quotas.written(rows, self.database.run(insert_rows, rows), day)
            self._long_texts.note_stored(rows)
        except DatabaseError as error:
            if error.is_full and any(map(_has_text, rows)):
                self._write_without_text(rows, error.reason)
            elif error.blames_data:
                self._write_apart(rows, error.reason)
            else:
                raise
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
            self._quotas.written(rows, self.database.run(insert_usage, rows), day)
        except DatabaseError as error:
            if not error.blames_data:
                raise
            log.error("Dropped the usage of %d requests: %s", len(rows), error.reason)

    def _write_apart(self, rows: list[Json], reason: str) -> None:
        """One row that the database will not take must not cost the others."""
        if len(rows) > 1:
            for row in rows:
                self._write([row])
        elif _has_text(rows[0]):
            self._write_without_text(rows, reason)
        else:
            log.error("Dropped the row of request %s: %s", rows[0]["request_id"], reason)
            self._keep_usage(rows[0])

    def _write_without_text(self, rows: list[Json], reason: str) -> None:
        self._write(list(map(without_text, rows)))
        self._long_texts.forget()
        log.error(
            "Stored request %s and %d more without text: %s",
            rows[0]["request_id"],
            len(rows) - 1,
            reason,
        )

    def _fold_dropped(self) -> None:
        if len(dropped := self._journal.dropped) > _MAX_DROPPED + self._folded:
            rows, dropped[:] = dropped[:], added_up(dropped)
            self._folded = len(dropped)
            self._quotas.replace(rows, dropped)

    def _keep_usage(self, row: Json) -> None:
        """The quotas have counted this request, so the reports must count it too."""
        with contextlib.suppress(KeyError, TypeError, OverflowError):
            if row["charged"]:
                self._write_usage([row])


def _has_text(row: Json) -> bool:
    return any(map(row.get, TEXT_COLUMNS))
