"""This process's tickets: gets them into the queue, hands over their grants, and takes them out."""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ParamSpec

import gevent
from gevent.event import Event

from llm_server.accounts.caller import Caller
from llm_server.accounts.quotas import Quotas
from llm_server.cluster.backend import Backend
from llm_server.database.usage import day_of
from llm_server.errors import Unavailable
from llm_server.generation import Json
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.messaging import Messaging
from llm_server.queue.priority_queue import AdmitResult, ForeignLayout, PriorityQueue
from llm_server.queue.snapshot import QueueSnapshot
from llm_server.queue.ticket import Capacity, Limits, Release, Ticket
from llm_server.workers.attempt import Attempt, Preempted
from llm_server.workers.job import Job, Wait, WaitReason

log = logging.getLogger(__name__)

P = ParamSpec("P")

RETRY_SECONDS = 0.2


def queue_unavailable(cause: QueueUnavailable | None = None) -> Unavailable:
    is_foreign = isinstance(cause, ForeignLayout)
    why = "nodes of another release are using its Redis" if is_foreign else "Redis does not answer"
    message = f"The queue is not available: {why}."
    return Unavailable(message, code="queue_unavailable", retry_after=4)


@dataclass(slots=True)
class Claim:
    job: Job
    ticket: Ticket
    candidates: Callable[[], Capacity]  # the backends that it could use right now
    expects_recovery: Callable[[], bool]  # whether to keep its place while it has no backend
    since: float = field(default_factory=time.monotonic)
    decided: Event = field(default_factory=Event)  # it has a slot, or no backend is left for it
    moved: bool = False  # its backends or its cost have changed, and Redis may not know yet
    awaits: WaitReason = "slot"
    is_pausable: bool = False
    slices: Sequence[int] = ()  # as in AdmitResult
    backend: Backend | None = None
    attempt: Attempt | None = None


class Dispatcher:
    def __init__(self, queue: PriorityQueue, quotas: Quotas) -> None:
        self.queue = queue
        self.claims: dict[str, Claim] = {}
        self.unreleased: dict[str, Release] = {}  # what Redis has yet to confirm
        self.snapshot = QueueSnapshot()  # as of the last beat
        self.connected = Event()  # Redis answers and knows our tickets
        self.outage: QueueUnavailable | None = None  # the latest
        self.beat_wanted = Event()
        self._quotas = quotas
        self._throughput: dict[str, list[float]] = {}

    def admit(self, claim: Claim, limits: Limits, patience: float = 0) -> AdmitResult:
        """Whatever this returns or raises, `release` must follow. `patience` is the seconds for
        which it waits for Redis, if that is longer than usual."""
        ticket = claim.ticket
        self.claims[ticket.id] = claim
        deadline = time.monotonic() + max(self.queue.grace, patience)
        while True:
            result = self._try_to_admit(claim, limits, deadline)
            if result and result.name != "recounting":
                break
            if result:  # Redis is back, and quotas are exact again after its short pause
                deadline = time.monotonic() + self.queue.grace
                with claim.job.scope:
                    gevent.sleep(RETRY_SECONDS)
            elif time.monotonic() >= deadline:
                raise queue_unavailable(self.outage)
        if not result.arrival:
            del self.claims[ticket.id]
            return result
        ticket.arrival = result.arrival
        self.claims.pop(ticket.replaces, None)
        if result.name == "running":
            self.grant(ticket.id, result.detail, result.slices)
        if not claim.decided.is_set():
            claim.job.place.estimated_wait = self._place(claim, result.detail, result.memory_wait)
        return result

    def check(self, caller: Caller, limits: Limits) -> AdmitResult | None:
        """Returns the limit that the caller has reached, as far as Redis can tell at once."""
        key = caller.account
        result = None
        if self.connected.is_set():
            with contextlib.suppress(QueueUnavailable):
                result = self.queue.check(key, limits.holder, limits, day_of(time.time()))
                if result and result.name == "unseeded":
                    self._seed(caller)
                    result = self.queue.check(key, limits.holder, limits, day_of(time.time()))
        return result if result and result.name not in ("unseeded", "recounting") else None

    def wait(self, claim: Claim, since: float, seconds: float | None) -> bool:
        """Tells whether the claim was decided within that many seconds of `since`."""
        job, ticket = claim.job, claim.ticket

        def is_decided_within(seconds: float | None) -> bool:
            with job.scope:
                return bool(
                    claim.decided.wait(seconds and max(since + seconds - time.monotonic(), 0))
                )

        must_wait, needs_memory = not claim.decided.is_set(), job.place.needs_memory
        try:
            if ticket.prefix_hashes and not is_decided_within(ticket.max_memory_wait):
                ticket.stop_waiting_for_memory()
                self.retarget(claim)
            return is_decided_within(seconds)
        finally:
            if must_wait:
                reason: WaitReason = (
                    "memory" if needs_memory or job.place.needs_memory else claim.awaits
                )
                job.place.waits.append(Wait(claim.since, time.monotonic() - claim.since, reason))
            job.place.position, job.place.needs_memory = 0, False
            if not job.attempts:
                job.place.waited = time.monotonic() - since

    def retarget(self, claim: Claim) -> None:
        """Points a waiting ticket at its candidates now, without waiting for the next heartbeat."""
        is_waiting = claim.ticket.arrival and not claim.decided.is_set()
        if is_waiting and (candidates := claim.candidates()):
            claim.ticket.aim_at(candidates)
            claim.moved = True
            gevent.spawn(self._restore, claim)

    def _restore(self, claim: Claim) -> None:
        if claim.ticket.id in self.claims:
            self.call_if_connected(self.queue.restore, [claim.ticket])

    def update_places(self, claims: list[Claim]) -> None:
        for claim in claims:
            if claim.job.place.position and (now := self.snapshot.positions.get(claim.ticket.id)):
                self._place(claim, now)

    def _place(self, claim: Claim, position: int, memory_wait: float = 0) -> float:
        """Returns the seconds that it should still wait."""
        ticket, place = claim.ticket, claim.job.place
        if line := self.snapshot.held.get(ticket.id):
            memory_wait = line.wait(position, time.monotonic() - claim.since)
        wait = memory_wait or self.snapshot.wait_on(ticket.backends, ticket.model, position)
        place.needs_memory = bool(memory_wait)
        place.position, place.expected_start = position, time.monotonic() + wait
        return wait

    def _try_to_admit(self, claim: Claim, limits: Limits, deadline: float) -> AdmitResult | None:
        if not self.connected.is_set():
            with claim.job.scope:
                if not self.connected.wait(max(deadline - time.monotonic(), 0)):
                    return None
        try:
            result = self.queue.admit(claim.ticket, limits, day_of(time.time()))
            if result.name == "unseeded":
                self._seed(claim.job.caller)
                return None
            if result.name == "unknown_owner":
                raise QueueUnavailable("it has lost our tickets")
        except QueueUnavailable as error:
            self.lost(error)
            return None
        return result

    def _seed(self, caller: Caller) -> None:
        for account in caller.accounts:
            self._quotas.seed(account)

    def grant(self, ticket_id: str, backend: str, slices: Sequence[int] = ()) -> None:
        if (claim := self.claims.get(ticket_id)) and not claim.decided.is_set():
            claim.ticket.backend, claim.slices = backend, slices
            claim.decided.set()

    def release(self, ticket_id: str, release: Release) -> None:
        """This never fails. What Redis misses now, the heartbeat tells it later."""
        if self.claims.pop(ticket_id, None) is None:
            return
        self.unreleased[ticket_id] = release
        if self.call_if_connected(self.queue.release, ticket_id, release):
            self.unreleased.pop(ticket_id, None)

    def schedule(self, preempt_after: float) -> None:
        """Timeouts and preemptions fall due without any event, so waiting processes poll for
        them."""
        if any(not claim.decided.is_set() for claim in self.claims.values()):
            self.call_if_connected(self.queue.schedule, preempt_after)

    def end_slice(self, ticket_id: str) -> int:
        with contextlib.suppress(QueueUnavailable):  # The heartbeat reports an outage.
            if self.connected.is_set():
                return self.queue.end_slice(ticket_id)
        return 0

    def end_reading(self, ticket_id: str, are_slices_kept: bool | None) -> None:
        self.call_if_connected(self.queue.end_reading, ticket_id, are_slices_kept)

    def call_if_connected(self, call: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> bool:
        """Calls a method of the queue unless Redis is away, and returns whether that worked."""
        if not self.connected.is_set():
            return False
        try:
            call(*args, **kwargs)
        except QueueUnavailable as error:
            self.lost(error)
            return False
        return True

    def pause(self, ticket_id: str, only_unstarted: bool) -> None:
        """`only_unstarted` takes back a request that seems to be queued inside its engine. That
        happens only once, since a model that thinks in silence looks the same."""
        if (claim := self.claims.get(ticket_id)) and (attempt := claim.attempt):
            if not only_unstarted:
                claim.job.scope.pause_if(attempt.can_pause)
            elif not any(a.result == Preempted() and not a.first_token for a in claim.job.attempts):
                claim.job.scope.pause_if(lambda: not attempt.first_token and attempt.can_pause())

    def note_throughput(self, model: str, seconds: float, tokens: int) -> None:
        sums = self._throughput.setdefault(model, [0, 0, 0])
        sums[0] += 1
        sums[1] += seconds
        sums[2] += tokens

    def take_throughput(self) -> dict[str, list[float]]:
        throughput, self._throughput = self._throughput, {}
        return throughput

    def lost(self, error: QueueUnavailable) -> None:
        self.outage = error.with_traceback(None)
        if self.connected.is_set():
            log.warning("Lost Redis: %s. Running replies go on.", str(error).rstrip("."))
            self.connected.clear()
            self.beat_wanted.set()

    def listen(self, messaging: Messaging, on_message: Callable[[Json], None]) -> None:
        self.connected.wait()
        try:
            message = messaging.receive()
        except QueueUnavailable as error:
            self.lost(error)
            return
        if message and "grant" in message:
            self.grant(message["grant"], message["backend"], message.get("slices", ()))
        elif message and "pause" in message:
            self.pause(message["pause"], message["only_unstarted"])
        elif message:
            on_message(message)
