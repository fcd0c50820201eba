"""The steps of erasing a member, in the order that leaves nothing behind."""

from collections.abc import Callable
from typing import NamedTuple

from llm_server.database.connection import Database, DatabaseThread
from llm_server.database.erasure import begin_erasure, erase_rows, leave_no_copy
from llm_server.database.keys import Key, find_key


class Erased(NamedTuple):
    key: Key
    rows: int
    warning: str | None


def erase_member(
    database: Database | DatabaseThread, reference: str, empty_journals: Callable[[], object]
) -> Erased:
    key = database.run(find_key, reference)
    until = database.run(begin_erasure, key.id)
    empty_journals()
    rows = 0
    while times := database.run(erase_rows, key.id, until):
        rows, until = rows + len(times), times[-1]
    if database.run(leave_no_copy):
        return Erased(key, rows, None)
    return Erased(
        key, rows, "A reader kept old text in SQLite's log file. Erase again when it has ended."
    )
