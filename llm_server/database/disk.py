"""How much room is left on the disks of the journal and of a SQLite database."""

import contextlib
import shutil

import sqlalchemy as sa

from llm_server.config.schema import Settings

_MIN_RESERVE, _MAX_RESERVE = 8 << 20, 512 << 20
_WARNING_RESERVES = 10


class DiskSpace:
    """The reserve is kept for rows without text, and for the room that pruning and erasing need."""

    def __init__(self, settings: Settings) -> None:
        self.is_low = self.is_almost_full = False
        self.free = 0  # bytes, on the fuller disk
        self._folders = {
            settings.data_dir,
            *([] if settings.mysql else [settings.sqlite_path.parent]),
        }

    def check(self, reusable: int = 0) -> None:
        """`reusable` is the room inside the database's file, which deleted rows have left."""
        with contextlib.suppress(OSError):
            total, _, self.free = min(
                map(shutil.disk_usage, self._folders), key=lambda disk: disk.free
            )
            reserve = min(max(total / 50, _MIN_RESERVE), _MAX_RESERVE, total / 4)
            room = self.free + (reusable if self.free > reserve / 2 else 0)
            self.is_almost_full = room < reserve
            self.is_low = room < min(_WARNING_RESERVES * reserve, total / 2)


def reusable_bytes(connection: sa.Connection) -> int:
    if connection.dialect.name != "sqlite":
        return 0
    query = "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
    return int(connection.exec_driver_sql(query).scalar_one())
