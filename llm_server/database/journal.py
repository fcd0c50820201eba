"""Rows on their way to SQL, as JSON lines in files.

A process holds a lock on each of its files until the rows are committed. The lock dies with the
process, so a file that can be locked is an orphan, and whoever finds it finishes the job.
"""

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path

import orjson

from llm_server.generation import Json
from llm_server.secrecy import IN_BOTH_PREFIXES, without_issued_keys

log = logging.getLogger(__name__)

_BATCH_ROWS = 500
_BATCH_BYTES = 2 << 20


class Segment:
    """One locked journal file."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self.size = os.fstat(descriptor).st_size
        self._descriptor = descriptor
        self._committed = 0

    def append(self, line: bytes) -> None:
        # Written at a known offset, so that the next row covers whatever a full disk left of one.
        if os.pwrite(self._descriptor, line, self.size) < len(line):
            os.ftruncate(self._descriptor, self.size)
            raise OSError("No space left on device")
        self.size += len(line)

    def batches(self) -> Iterator[list[Json]]:
        """The rows not yet committed. A batch counts as committed once the next is asked for."""
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(self._committed)
            while lines := file.readlines(_BATCH_BYTES)[:_BATCH_ROWS]:
                yield [row for line in lines if (row := self._parse(line))]
                self._committed += sum(map(len, lines))
                file.seek(self._committed)

    def _parse(self, line: bytes) -> Json | None:
        with contextlib.suppress(orjson.JSONDecodeError):
            if isinstance(row := orjson.loads(line), dict) and "request_id" in row:
                return row
        log.warning("Skipped a half-written row in %s.", self.path.name)
        return None

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)
        os.close(self._descriptor)


class Journal:
    def __init__(self, folder: Path) -> None:
        self.dropped: list[Json] = []  # the usage of rows that found no room, which still counts
        self._folder = folder
        self._open: Segment | None = None
        self._sealed: list[Segment] = []

    def append(self, row: Json, max_bytes: int) -> None:
        """Raises OSError if the row cannot be kept."""
        line = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
        if IN_BOTH_PREFIXES.encode() in line:
            line = without_issued_keys(line.decode()).encode()
        self._open = self._open or self._create()
        if sum(segment.size for segment in (self._open, *self._sealed)) + len(line) > max_bytes:
            raise OSError("max_journal_bytes is reached")
        self._open.append(line)

    def unwritten(self) -> Iterator[list[Json]]:
        """Batches of rows to commit. What is not iterated past is offered again next time."""
        if self._open and not self._sealed:
            self._sealed.append(self._open)
            self._open = None
        while self._sealed:
            yield from self._sealed[0].batches()
            self._sealed.pop(0).delete()

    def adopt_orphans(self) -> None:
        for path in sorted(self._folder.glob("*.jsonl")):
            with contextlib.suppress(OSError):
                self._sealed.append(Segment(path, _open_locked(path, os.O_RDONLY)))

    def backlog_bytes(self) -> int:
        """Of all the processes that share the folder."""
        size = 0
        for path in self._folder.glob("*.jsonl"):
            with contextlib.suppress(FileNotFoundError):
                size += path.stat().st_size
        return size

    def _create(self) -> Segment:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Named only once it is locked, or another process could take it for an orphan.
        unnamed = self._folder / f"{os.getpid()}.new"
        descriptor = _open_locked(unnamed, os.O_RDWR | os.O_CREAT)
        try:
            path = unnamed.rename(self._folder / f"{time.time_ns()}-{os.getpid()}.jsonl")
        except OSError:
            os.close(descriptor)
            raise
        return Segment(path, descriptor)


def _open_locked(path: Path, flags: int) -> int:
    descriptor = os.open(path, flags, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
