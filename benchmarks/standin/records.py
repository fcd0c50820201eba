"""When each generation reached the engine and when it ended, in a file that survives kill -9."""

import itertools
import math
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Record:
    """Times are `time.monotonic()`, which all processes of a machine share."""

    job: int
    arrived: float
    ended: float = math.inf
    cancelled: bool = False


class Recorder:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)
        self._serials = itertools.count()

    def arrived(self, job: int) -> int:
        serial = next(self._serials)
        self._file.write(b"arrived %d %f %d\n" % (serial, time.monotonic(), job))
        return serial

    def ended(self, serial: int, cancelled: bool) -> None:
        self._file.write(b"ended %d %f %d\n" % (serial, time.monotonic(), cancelled))


def read_records(path: Path) -> list[Record]:
    """In order of arrival."""
    records: list[Record] = []
    for line in path.read_text().split("\n")[:-1]:
        event, serial, moment, detail = line.split()
        if event == "arrived":
            records.append(Record(int(detail), float(moment)))
        else:
            record = records[int(serial)]
            record.ended, record.cancelled = float(moment), detail == "1"
    return records
