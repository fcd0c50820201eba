"""The steps of an erasure, in the order that leaves nothing behind."""

import time
from collections.abc import Callable
from typing import NamedTuple

from llm_server.accounts.addresses import parse_address
from llm_server.config.schema import Settings
from llm_server.database import erasure
from llm_server.database.browsing import request_id_in
from llm_server.database.connection import Database, DatabaseThread
from llm_server.database.erasure import Subject
from llm_server.database.migrations import upgrade_copies
from llm_server.database.pieces import drop_orphans, load_stale, sweep
from llm_server.errors import InvalidRequest

_PAUSE_SECONDS = 0.1  # a writer that waits for SQLite's lock looks at least this often
_READERS_SECONDS = 30
_STILL_IN_SQLITE = "A reader kept old text in SQLite's log file. Erase again when it has ended."
_STILL_IN_A_JOURNAL = "Not every process has confirmed that its journal is empty. Erase again."
_NO_SUCH_REQUEST = "No row has that id. If that request is still running, its text is not kept."


class Erased(NamedTuple):
    rows: int
    warning: str | None


def subject_of(address: str | None, request_id: str | None) -> Subject:
    """Takes one of the two, as an admin has typed it."""
    if bool(address) == bool(request_id):
        raise InvalidRequest("Name either an address or a request.")
    if request_id:
        return Subject("request", request_id_in(request_id))
    if not (found := parse_address((address or "").strip())):
        raise InvalidRequest("That is no single address, such as 203.0.113.7.", field="address")
    return Subject("address", *found[1:])


def erase(
    database: Database | DatabaseThread,
    settings: Settings,
    subject: Subject,
    empty_journals: Callable[[], bool],
) -> Erased:
    until = database.run(erasure.begin_erasure, subject)
    are_empty, rows = empty_journals(), 0
    while times := database.run(erasure.erase_rows, subject, until):
        rows, until = rows + len(times), times[-1]
        time.sleep(_PAUSE_SECONDS)
    database.run(drop_orphans)
    # Otherwise a row in a journal may need these pieces, and the pruner sweeps later.
    if are_empty:
        sweep(database, database.run(load_stale), lambda: time.sleep(_PAUSE_SECONDS / 10))
    if subject.kind == "request" and not database.run(erasure.has_rows, subject):
        return Erased(0, _NO_SUCH_REQUEST)
    database.run(erasure.erase_from_totals, subject)
    if not settings.mysql:
        for copy in upgrade_copies(settings) if rows else ():
            copy.unlink(missing_ok=True)
        if not _leave_no_copy(database):
            return Erased(rows, _STILL_IN_SQLITE)
    return Erased(rows, None if are_empty else _STILL_IN_A_JOURNAL)


def _leave_no_copy(database: Database | DatabaseThread) -> bool:
    database.run(erasure.rewrite_once)  # in case the disk had no room for that at the upgrade
    database.run(erasure.rebuild_address_indexes)
    deadline = time.monotonic() + _READERS_SECONDS
    while not database.run(erasure.empty_write_ahead_log):
        if time.monotonic() > deadline:
            return False
        time.sleep(_PAUSE_SECONDS)
    return True
