"""One process's side of the queue. Each method is one round trip, described in its Lua script."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import orjson

from llm_server.generation import Json
from llm_server.queue import REDIS_LAYOUT
from llm_server.queue.backends import HealthEvent, Observation, Registration, Silent
from llm_server.queue.connection import QueueUnavailable, RedisClient
from llm_server.queue.snapshot import QueueSnapshot, pairs
from llm_server.queue.ticket import Limits, Release, Ticket


class AdmitResult(NamedTuple):
    name: str  # "running", "waiting", or why the ticket was not admitted
    detail: Any = None  # the backend, the position, or seconds to wait
    arrival: str = ""
    slices: Sequence[int] = ()  # if its prompt is to be read in slices; see lua/lib/slices.lua
    memory_wait: int = 0  # the seconds that it should wait for memory, if it does


class Use(NamedTuple):
    uses: int
    tokens_today: int
    running: int = 0  # requests in progress, which the others leave out
    tokens_set_aside: int = 0


class ForeignLayout(QueueUnavailable):
    def __init__(self) -> None:
        super().__init__("nodes of another release are using it. Stop or upgrade those.")


class PriorityQueue:
    """Every method may raise QueueUnavailable."""

    def __init__(self, redis: RedisClient, lease: float = 10) -> None:
        self.owner = redis.owner
        self.grace = 0.4 * lease  # Every live process beats within this time.
        self.beat_seconds = self.grace / 2
        self._lease = lease
        self._run = redis.run
        self._redis = redis

    def admit(self, ticket: Ticket, limits: Limits, today: str = "") -> AdmitResult:
        return AdmitResult(*self._run("admit", orjson.dumps(ticket), orjson.dumps(limits), today))

    def check(self, key: str, holder: str, limits: Limits, today: str) -> AdmitResult | None:
        found = self._run("check", key, holder, orjson.dumps(limits), today)
        return AdmitResult(*found) if found else None

    def use_of(self, key: str, today: str) -> Use | None:
        """Returns None if the key's totals must first be loaded from SQL."""
        found = self._run("quota_use", key, today)
        return Use(*found) if found else None

    def inspect(self) -> bool:
        """Returns whether Redis had lost a key, and has been emptied for that."""
        event = self._run("inspect", REDIS_LAYOUT, self.grace)
        if event == "foreign":
            raise ForeignLayout
        return bool(event == "emptied")

    def release(self, ticket_id: str, release: Release) -> None:
        tokens = -1 if release.tokens is None else release.tokens
        stats = orjson.dumps(release.stats) if release.stats else ""
        self._run("release", ticket_id, release.cost, tokens, stats)

    def end_slice(self, ticket_id: str) -> int:
        """Returns how many people are being answered on the ticket's backend."""
        return int(self._run("end_slice", ticket_id))

    def end_reading(self, ticket_id: str, are_slices_kept: bool | None) -> None:
        self._run("end_reading", ticket_id, "" if are_slices_kept is None else int(are_slices_kept))

    def schedule(self, preempt_after: float) -> None:
        self._run("schedule", preempt_after)

    def register_backends(
        self, backends: list[Registration], default: str = "", replaced: str = ""
    ) -> str:
        """Returns the cluster's default model."""
        return str(self._run("register_backends", orjson.dumps(backends), default, replaced) or "")

    def report_health(
        self, backend: str, event: HealthEvent, retry_after: float = 0, suspect: str = ""
    ) -> None:
        self._run("report_health", backend, event, retry_after, suspect)

    def report_shared_context(self, backend: str, model: str, context: int) -> None:
        self._run("report_shared_context", backend, model, context)

    def observe(self, backend: str, every: float, silent: Silent) -> Observation | None:
        """Returns None if it is not this process's turn to sample the backend."""
        found = self._run("observe", self.owner, backend, every, orjson.dumps([*silent]))
        return Observation(Silent(*found[0]), *found[1:]) if found else None

    def learn(
        self, backend: str, slots: int, notes: bytes, hit_rate: float | None, surplus: int
    ) -> None:
        self._run("learn", backend, slots, notes, "" if hit_rate is None else hit_rate, surplus)

    def beat(
        self, throughput: Mapping[str, Sequence[float]], list_tickets: bool = True
    ) -> dict[str, str] | None:
        """Returns this process's tickets and their backends, or None if it has to restore them."""
        arguments = (self._lease, self.grace, orjson.dumps(throughput), int(list_tickets))
        owned = self._run("beat", self.owner, *arguments)
        return None if owned is None else pairs(owned)

    def restore(
        self,
        tickets: Iterable[Ticket] = (),
        charges: Iterable[Sequence[object]] = (),
        *,
        first_start: bool = False,
    ) -> None:
        pause = 0 if first_start else self.grace
        lists = orjson.dumps(list(tickets)), orjson.dumps(list(charges))
        self._run("restore", self.owner, self._lease, pause, *lists)

    def leave(self) -> None:
        self._run("leave", self.owner)

    def settle(self, today: str, entries: list[Json]) -> None:
        self._run("settle", self.owner, today, orjson.dumps(entries))

    def snapshot(self, backends: list[str], *, positions: bool = False) -> QueueSnapshot:
        return QueueSnapshot.parse(backends, self._run("snapshot", int(positions), *backends))

    def has_running(self, client: str, model: str) -> bool:
        return bool(self._redis.execute("HEXISTS", f"llm:running:{model}", client))

    def report_eta(self, ends: Mapping[str, list[float]]) -> None:
        self._run("report_eta", self.owner, orjson.dumps(ends))
