"""The steps of erasing a member, in the order that leaves nothing behind."""

from collections.abc import Callable
from typing import NamedTuple

from llm_server.database.connection import Database, DatabaseThread
from llm_server.database.erasure import begin_erasure, erase_rows, leave_no_copy
from llm_server.database.keys import Key, find_key

_STILL_IN_SQLITE = "A reader kept old text in SQLite's log file. Erase again when it has ended."
_STILL_IN_A_JOURNAL = "Not every process has confirmed that its journal is empty. Erase again."


class Erased(NamedTuple):
    key: Key
    rows: int
    warning: str | None


def erase_member(
    database: Database | DatabaseThread, reference: str, empty_journals: Callable[[], bool]
) -> Erased:
    key = database.run(find_key, reference)
    until = database.run(begin_erasure, key.id)
    are_empty = empty_journals()
    rows = 0
    while times := database.run(erase_rows, key.id, until):
        rows, until = rows + len(times), times[-1]
    if not database.run(leave_no_copy):
        return Erased(key, rows, _STILL_IN_SQLITE)
    return Erased(key, rows, None if are_empty else _STILL_IN_A_JOURNAL)
