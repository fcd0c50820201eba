"""Rows on their way to SQL, as JSON lines in files.

A process holds a lock on each of its files until the rows are committed. The lock dies with the
process, so a file that can be locked is an orphan, and whoever finds it finishes the job.

A `.running` file holds the rows that requests in progress are to get if their process dies. Each
line replaces the request's earlier ones, and a line with only its id says that it has ended.
"""

import contextlib
import fcntl
import logging
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

import orjson

from llm_server.generation import Json
from llm_server.util.redaction import IN_BOTH_PREFIXES, without_issued_keys

log = logging.getLogger(__name__)

_BATCH_ROWS = 500
_BATCH_BYTES = 2 << 20
_LINE_BYTES = 4096  # several times a row without its text
_ENDED, _RUNNING = ".jsonl", ".running"
_NO_SENDER = {"ip": "", "network": "", "end_user": None}


class Segment:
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
        """Yields the uncommitted rows. A batch counts as committed once the next is asked for."""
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


class _RunningSegment(Segment):
    def batches(self) -> Iterator[list[Json]]:
        latest = {row["request_id"]: row for rows in super().batches() for row in rows}
        self._committed = 0  # so that all are offered again after a failure
        rows = [row for row in latest.values() if len(row) > 1]
        for start in range(0, len(rows), _BATCH_ROWS):
            yield rows[start : start + _BATCH_ROWS]


class RunningRows:
    """Keeps this process's `.running` file. It raises OSError where the disk is full."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: Segment | None = None
        self._rows: dict[str, Json] = {}
        self._erased_at = 0.0

    def put(self, row: Json) -> None:
        self._rows[row["request_id"]] = row
        self._append(row)

    def remove(self, request_id: str) -> None:
        if self._rows.pop(request_id, None):
            self._append({"request_id": request_id})

    def forget_senders(self) -> None:
        """After an erasure, no request that is in progress leaves its address or user on disk."""
        self._erased_at = time.time()
        self._rewrite()

    def _append(self, row: Json) -> None:
        file = self._file
        if file and self._rows and file.size < _BATCH_BYTES + _LINE_BYTES * len(self._rows):
            file.append(self._line(row))
        else:
            self._rewrite()

    def _rewrite(self) -> None:
        old, self._file = self._file, None
        try:
            if self._rows:
                self._file = _create(self._folder, _RUNNING)
                self._file.append(b"".join(map(self._line, self._rows.values())))
        finally:
            if old:
                old.delete()

    def _line(self, row: Json) -> bytes:
        is_erased = row.get("timestamp", math.inf) <= self._erased_at
        return _line_of(row | _NO_SENDER if is_erased else row)


class Journal:
    def __init__(self, folder: Path) -> None:
        self.dropped: list[Json] = []  # the usage of rows that found no room, which still counts
        self.running = RunningRows(folder)
        self._folder = folder
        self._open: Segment | None = None
        self._sealed: list[Segment] = []

    def append(self, row: Json, max_bytes: float) -> None:
        """Raises OSError if the row cannot be kept."""
        line = _line_of(row)
        self._open = self._open or _create(self._folder, _ENDED)
        if sum(segment.size for segment in (self._open, *self._sealed)) + len(line) > max_bytes:
            raise OSError("max_journal_bytes is reached")
        self._open.append(line)

    def unwritten(self) -> Iterator[list[Json]]:
        """Yields batches of rows to commit. A batch is offered again unless the next is asked
        for."""
        if self._open and not self._sealed:
            self._sealed.append(self._open)
            self._open = None
        while self._sealed:
            yield from self._sealed[0].batches()
            self._sealed.pop(0).delete()

    def adopt_orphans(self) -> None:
        for suffix, kind in ((_ENDED, Segment), (_RUNNING, _RunningSegment)):
            for path in sorted(self._folder.glob(f"*{suffix}")):
                with contextlib.suppress(OSError):
                    self._sealed.append(kind(path, _open_locked(path, os.O_RDONLY)))

    def backlog_bytes(self) -> int:
        size = 0
        for path in self._folder.glob(f"*{_ENDED}"):
            with contextlib.suppress(FileNotFoundError):
                size += path.stat().st_size
        return size


def _line_of(row: Json) -> bytes:
    line = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
    may_hold_key = IN_BOTH_PREFIXES.encode() in line
    return without_issued_keys(line.decode()).encode() if may_hold_key else line


def _create(folder: Path, suffix: str) -> Segment:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Named only once it is locked, or another process could take it for an orphan.
    unnamed = folder / f"{os.getpid()}.new"
    descriptor = _open_locked(unnamed, os.O_RDWR | os.O_CREAT)
    try:
        path = unnamed.rename(folder / f"{time.time_ns()}-{os.getpid()}{suffix}")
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
