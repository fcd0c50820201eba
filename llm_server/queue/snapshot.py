"""The queue at one moment, and the waits that follow from it."""

import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import orjson

from llm_server.cluster.backend import BackendStats
from llm_server.queue.backends import stats_of
from llm_server.queue.ticket import Capacity


class Throughput(NamedTuple):
    """Sums over a model's recent requests, on all nodes. `seconds` is time spent holding a slot."""

    requests: float = 0
    seconds: float = 0
    tokens: float = 0

    @property
    def seconds_per_request(self) -> float:
        return self.seconds / self.requests if self.requests else _UNMEASURED_SECONDS

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0


class MemoryLine(NamedTuple):
    """Requests that wait for the memory of the same backends."""

    model: str
    length: int
    gap: float  # seconds between one admission and the next
    longest_wait: float
    tickets: list[str]  # in order, if positions were asked for

    def wait(self, position: int, waited: float = 0) -> float:
        return max(min(position * self.gap, self.longest_wait - waited), 1)


_UNMEASURED_SECONDS = 5.0
_STALE_SECONDS = 1.5


@dataclass
class QueueSnapshot:
    processing: int = 0
    running: dict[str, int] = field(default_factory=dict)  # by backend
    waiting: Counter[str] = field(default_factory=Counter)  # by model
    throughput: dict[str, Throughput] = field(default_factory=dict)  # by model
    positions: dict[str, int] = field(default_factory=dict)  # by ticket, from 1
    backend_stats: dict[str, BackendStats] = field(default_factory=dict)  # by backend
    ends: dict[str, list[float]] = field(default_factory=dict)  # seconds, by backend
    memory_lines: list[MemoryLine] = field(default_factory=list)
    held: dict[str, MemoryLine] = field(default_factory=dict)  # by ticket
    taken_at: float = field(default_factory=time.monotonic)

    @classmethod
    def parse(cls, backends: list[str], answer: list[Any]) -> "QueueSnapshot":
        tickets, running, throughput, waiting, orders, records, now, expected, lines = answer
        snapshot = cls(running=dict(zip(backends, running, strict=True)))
        snapshot.throughput = {
            model: Throughput(*orjson.loads(sums)) for model, sums in pairs(throughput).items()
        }
        for backend, record in zip(backends, records, strict=True):
            snapshot.backend_stats[backend] = stats_of(orjson.loads(record), float(now))
        for told in map(orjson.loads, expected):
            if (age := float(now) - told["at"]) < _STALE_SECONDS:
                for backend, seconds in told["seconds"].items():
                    snapshot.ends.setdefault(backend, []).extend(left - age for left in seconds)
        snapshot.waiting.update({model: int(n) for model, n in pairs(waiting).items()})
        snapshot.memory_lines = [MemoryLine(*orjson.loads(line)) for line in lines]
        snapshot.held = {name: line for line in snapshot.memory_lines for name in line.tickets}
        for order in (*orders, *(line.tickets for line in snapshot.memory_lines)):
            snapshot.positions.update(zip(order, count(1)))
        snapshot.processing = tickets - snapshot.waiting.total()
        return snapshot

    def waiting_for_memory(self, model: str) -> int:
        return sum(line.length for line in self.memory_lines if line.model == model)

    def memory_wait(self, model: str) -> float:
        """Returns the seconds that one more session should wait for memory."""
        lines = (line for line in self.memory_lines if line.model == model)
        return max((line.wait(line.length + 1) for line in lines), default=0)

    def wait(self, model: str, position: int, slots: int) -> float:
        """Returns seconds until that place in line is served, if slots go on freeing as they have
        been."""
        seconds = self.throughput.get(model, Throughput()).seconds_per_request
        return position * seconds / max(slots, 1)

    def wait_on(self, backends: Capacity, model: str, position: int) -> float:
        """Estimates the wait from the measured speed of these backends."""
        usual, backends = self.wait(model, 1, 1), self._within_reach(backends, model)
        holds = ((slots, self.backend_stats.get(name, BackendStats())) for name, slots in backends)
        rate = sum(slots / max(stats.seconds_per_request or usual, 1e-3) for slots, stats in holds)
        if rate and (by_progress := self._wait_by_progress(backends, position, rate)):
            return by_progress
        return position / rate if rate else position * usual

    def is_guess(self, backends: Capacity, model: str) -> bool:
        return self._wait_by_progress(self._within_reach(backends, model), 1, 1) is None

    def _within_reach(self, backends: Capacity, model: str) -> Capacity:
        """Slots that stay free while requests wait are kept for newcomers."""
        if self.waiting[model] <= self.waiting_for_memory(model):
            return backends
        used = [(name, min(slots, self.running.get(name, 0))) for name, slots in backends]
        return used if any(slots for _, slots in used) else backends

    def _wait_by_progress(self, backends: Capacity, position: int, rate: float) -> float | None:
        """Estimates the wait from the running replies, if the end of each can be foreseen."""
        slots = sum(dict(backends).values())
        ends = sorted(end for backend, _ in backends for end in self.ends.get(backend, ()))
        if not 0 < slots <= len(ends) or position < 1:
            return None
        rounds, place = divmod(position - 1, slots)
        left = ends[place] - (time.monotonic() - self.taken_at)
        return left + rounds * slots / rate if left > 0 else None


def pairs(flat: list[str]) -> dict[str, str]:
    return dict(zip(flat[::2], flat[1::2], strict=True))
