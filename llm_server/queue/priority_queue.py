"""One process's side of the queue. Each method is one round trip, described in its Lua script."""

import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import orjson

from llm_server.generation import Json
from llm_server.layout import REDIS_LAYOUT
from llm_server.queue.backends import Declaration, Finding, Observation
from llm_server.queue.connection import TIMEOUT_SECONDS, Connections, QueueUnavailable, Script
from llm_server.queue.subscription import Subscription
from llm_server.queue.survey import Survey, pairs
from llm_server.queue.ticket import Limits, Release, Ticket

BEAT_SECONDS = 2.0
LEASE_SECONDS = 10.0
# Long enough for every live process to beat, even one that has only just done so.
GRACE_SECONDS = 2 * BEAT_SECONDS

_SCRIPTS = (
    *("admit", "release", "nudge", "beat", "restore", "leave", "settle", "survey"),
    *("declare", "judge", "overfull", "observe", "learn", "post", "throttle"),
    *("check", "use", "inspect", "expect", "alerts", "lend", "loans", "prompts"),
)


class Verdict(NamedTuple):
    name: str  # "running", "waiting", or why the ticket was not admitted
    detail: Any = None  # the backend, the position, or seconds to wait
    arrival: str = ""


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

    def __init__(
        self, url: str, lease: float = LEASE_SECONDS, grace: float = GRACE_SECONDS
    ) -> None:
        self.owner = f"{REDIS_LAYOUT}-{secrets.token_hex(8)}"
        self._lease = lease
        self.grace = grace
        self._redis = Connections(url)
        self._subscription: Subscription | None = None
        self._scripts = {name: Script(name) for name in _SCRIPTS}

    @classmethod
    def with_lease(cls, url: str, lease: float) -> "PriorityQueue":
        return cls(url, lease, lease * GRACE_SECONDS / LEASE_SECONDS)

    @classmethod
    def for_command(cls, url: str) -> "PriorityQueue":
        """It has no lease, but can be answered."""
        queue = cls(url)
        queue.owner += "-command"
        return queue

    @property
    def beat_seconds(self) -> float:
        return self.grace / 2

    def admit(self, ticket: Ticket, limits: Limits, today: str = "") -> Verdict:
        return Verdict(*self._run("admit", orjson.dumps(ticket), orjson.dumps(limits), today))

    def check(self, key: str, holder: str, limits: Limits, today: str) -> Verdict | None:
        found = self._run("check", key, holder, orjson.dumps(limits), today)
        return Verdict(*found) if found else None

    def use_of(self, key: str, today: str) -> Use | None:
        """None if the key must be seeded first."""
        found = self._run("use", key, today)
        return Use(*found) if found else None

    def inspect(self) -> bool:
        """Returns whether Redis had lost a key, and has been emptied for that."""
        finding = self._run("inspect", REDIS_LAYOUT, self.grace)
        if finding == "foreign":
            raise ForeignLayout
        return bool(finding == "emptied")

    def release(self, ticket_id: str, release: Release) -> None:
        tokens = -1 if release.tokens is None else release.tokens
        leg = orjson.dumps(release.leg) if release.leg else ""
        self._run("release", ticket_id, release.cost, tokens, leg)

    def nudge(self, preempt_after: float) -> None:
        self._run("nudge", preempt_after)

    def declare(self, backends: list[Declaration], default: str = "", replaced: str = "") -> str:
        """Returns the cluster's default model."""
        return str(self._run("declare", orjson.dumps(backends), default, replaced) or "")

    def judge(self, backend: str, finding: Finding, rest: float = 0) -> None:
        self._run("judge", backend, finding, rest)

    def note_overfull(self, backend: str, model: str, context: int) -> None:
        self._run("overfull", backend, model, context)

    def observe(self, backend: str, every: float, silent: int, overdue: int) -> Observation | None:
        """None if it is not this process's turn to sample the backend."""
        found = self._run("observe", self.owner, backend, every, silent, overdue)
        return Observation(*found) if found else None

    def learn(
        self, backend: str, slots: int, notes: bytes, hit_rate: float | None, surplus: int
    ) -> None:
        self._run("learn", backend, slots, notes, "" if hit_rate is None else hit_rate, surplus)

    def beat(
        self, pace: Mapping[str, Sequence[float]], list_tickets: bool = True
    ) -> dict[str, str] | None:
        """This process's tickets and their backends, or None if it has to restore them."""
        arguments = (self._lease, self.grace, orjson.dumps(pace), int(list_tickets))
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

    def survey(self, backends: list[str], *, positions: bool = False) -> Survey:
        return Survey.parse(backends, self._run("survey", int(positions), *backends))

    def expect(self, ends: Mapping[str, list[float]]) -> None:
        self._run("expect", self.owner, orjson.dumps(ends))

    def alerts(self, troubles: Mapping[str, Sequence[object]]) -> list[str]:
        return list(self._run("alerts", orjson.dumps(troubles, default=list)))

    def remember_prompt(self, caller: str, entries: list[str]) -> list[str]:
        return list(self._run("prompts", caller, *entries))

    def post(self, message: Json, to: str = "") -> int:
        """Send to one process, or to all the others. Returns how many that is."""
        return int(self._run("post", self.owner, to, orjson.dumps(message)))

    def receive(self) -> Json | None:
        """Wait a little while for the next message."""
        popped = self._redis.execute("BLPOP", f"llm:inbox:{self.owner}", int(TIMEOUT_SECONDS / 2))
        message: Json | None = popped and orjson.loads(popped[1])
        return message

    def lend(self, backend: str, tunnel: str, entry: str, seconds: float, is_new: bool) -> bool:
        return bool(self._run("lend", backend, tunnel, entry, seconds, int(is_new)))

    def loans(self) -> list[tuple[str, bool]]:
        return [(entry, bool(is_connected)) for entry, is_connected in self._run("loans")]

    def publish(self, owner: str, message: bytes) -> bool:
        """Nothing is stored. Returns whether that process was listening."""
        return bool(self._redis.execute("PUBLISH", f"llm:relay:{owner}", message))

    def published(self) -> Json | None:
        """Wait a little while for the next message that was published to this process."""
        self._subscription = self._subscription or Subscription(
            self._redis, f"llm:relay:{self.owner}"
        )
        text = self._subscription.next()
        return orjson.loads(text) if text else None

    def share(self, name: str, value: bytes, seconds: float) -> None:
        """Leave something for the other processes to read, for a while."""
        self._redis.execute("SET", f"llm:shared:{name}", value, "PX", math.ceil(1000 * seconds))

    def shared(self, name: str) -> str | None:
        value: str | None = self._redis.execute("GET", f"llm:shared:{name}")
        return value

    def throttle(self, name: str, limit: int, window: int) -> int:
        """Count one use. Returns 0 if it is within the limit, else the seconds to wait."""
        return int(self._run("throttle", name, limit, window))

    def _run(self, script: str, *arguments: str | bytes | float) -> Any:
        return self._redis.run(self._scripts[script], *arguments)
