"""This process's tickets: gets them into the queue, hands over their grants, and takes them out."""

import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import gevent
from gevent.event import Event

from llm_server.accounts.caller import Caller
from llm_server.accounts.limits import holder_of
from llm_server.accounts.quotas import Quotas
from llm_server.cluster.backend import Backend
from llm_server.database.usage import day_of
from llm_server.errors import Unavailable
from llm_server.generation import Json
from llm_server.queue.backends import HealthEvent
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.messaging import Messaging
from llm_server.queue.priority_queue import AdmitResult, ForeignLayout, PriorityQueue
from llm_server.queue.snapshot import QueueSnapshot
from llm_server.queue.ticket import Capacity, Limits, Release, Ticket
from llm_server.workers.attempt import Attempt, Preempted
from llm_server.workers.job import Job

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.2


def queue_unavailable(cause: QueueUnavailable | None = None) -> Unavailable:
    is_foreign = isinstance(cause, ForeignLayout)
    why = "nodes of another release are using its Redis" if is_foreign else "Redis does not answer"
    return Unavailable(
        f"The queue is not available: {why}.",
        code="queue_unavailable",
        retry_after=4,
    )


@dataclass(slots=True)
class Claim:
    """A ticket, as the process that owns it knows it."""

    job: Job
    ticket: Ticket
    candidates: Callable[[], Capacity]  # the backends that it could use right now
    holds_on: Callable[[], bool]  # whether to keep its place while it has no backend
    decided: Event = field(default_factory=Event)  # it has a slot, or no backend is left for it
    moved: bool = False  # its backends or its cost have changed, and Redis may not know yet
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

    def admit(self, claim: Claim, limits: Limits) -> AdmitResult:
        """Whatever this returns or raises, `release` must follow."""
        ticket = claim.ticket
        self.claims[ticket.id] = claim
        deadline = time.monotonic() + self.queue.grace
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
            self.grant(ticket.id, result.detail)
        if not claim.decided.is_set():
            claim.job.place.estimated_wait = self._place(claim, result.detail)
        return result

    def check(self, caller: Caller, limits: Limits) -> AdmitResult | None:
        """The limit that the caller has reached, as far as Redis can tell at once."""
        key = caller.account
        result = None
        if self.connected.is_set():
            with contextlib.suppress(QueueUnavailable):
                result = self.queue.check(key, holder_of(caller), limits, day_of(time.time()))
                if result and result.name == "unseeded":
                    self._quotas.seed(key)
                    result = self.queue.check(key, holder_of(caller), limits, day_of(time.time()))
        return result if result and result.name not in ("unseeded", "recounting") else None

    def wait(self, claim: Claim, since: float, seconds: float | None) -> bool:
        """Whether the claim was decided within that many seconds of `since`."""
        job = claim.job
        try:
            with job.scope:
                left = seconds and max(since + seconds - time.monotonic(), 0)
                return bool(claim.decided.wait(left))
        finally:
            job.place.position = 0
            if not job.attempts:
                job.place.waited = time.monotonic() - since

    def retarget(self, claim: Claim) -> None:
        """Point a waiting ticket at its candidates now, and not only at the next beat."""
        if (
            claim.ticket.arrival
            and not claim.decided.is_set()
            and (candidates := claim.candidates())
        ):
            claim.ticket.aim_at(candidates)
            claim.moved = True
            gevent.spawn(self._restore, claim)

    def _restore(self, claim: Claim) -> None:
        if claim.ticket.id in self.claims:
            self._try(lambda: self.queue.restore([claim.ticket]))

    def update_places(self, claims: list[Claim]) -> None:
        for claim in claims:
            if claim.job.place.position and (now := self.snapshot.positions.get(claim.ticket.id)):
                self._place(claim, now)

    def _place(self, claim: Claim, position: int) -> float:
        """Returns the seconds that it should still wait."""
        ticket, place = claim.ticket, claim.job.place
        wait = self.snapshot.wait_on(ticket.backends, ticket.model, position)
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
                self._quotas.seed(claim.ticket.key)
                return None
            if result.name == "unknown_owner":
                raise QueueUnavailable("it has lost our tickets")
        except QueueUnavailable as error:
            self.lost(error)
            return None
        return result

    def grant(self, ticket_id: str, backend: str) -> None:
        if (claim := self.claims.get(ticket_id)) and not claim.decided.is_set():
            claim.ticket.backend = backend
            claim.decided.set()

    def release(self, ticket_id: str, release: Release) -> None:
        """Never fails: what Redis misses now, the heartbeat tells it later."""
        if self.claims.pop(ticket_id, None) is None:
            return
        self.unreleased[ticket_id] = release
        if self._try(lambda: self.queue.release(ticket_id, release)):
            self.unreleased.pop(ticket_id, None)

    def report_health(
        self, backend: str, event: HealthEvent, retry_after: float = 0, suspect: str = ""
    ) -> None:
        """Without Redis nothing is granted, so a report that is lost then does no harm."""
        self._try(lambda: self.queue.report_health(backend, event, retry_after, suspect))

    def report_shared_context(self, backend: str, model: str, context: int) -> None:
        self._try(lambda: self.queue.report_shared_context(backend, model, context))

    def schedule(self, preempt_after: float) -> None:
        """Patience runs out and pauses fall due with no event to mark it, so those who wait ask."""
        if any(not claim.decided.is_set() for claim in self.claims.values()):
            self._try(lambda: self.queue.schedule(preempt_after))

    def _try(self, call: Callable[[], None]) -> bool:
        if not self.connected.is_set():
            return False
        try:
            call()
        except QueueUnavailable as error:
            self.lost(error)
            return False
        return True

    def pause(self, ticket_id: str, only_unstarted: bool) -> None:
        """`only_unstarted` calls back a request that seems to wait inside its engine. That is done
        but once, since a model that thinks in silence looks the same."""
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
        """Take one message from the inbox, where grants arrive the moment that a slot frees."""
        self.connected.wait()
        try:
            message = messaging.receive()
        except QueueUnavailable as error:
            self.lost(error)
            return
        if message and "grant" in message:
            self.grant(message["grant"], message["backend"])
        elif message and "pause" in message:
            self.pause(message["pause"], message["only_unstarted"])
        elif message:
            on_message(message)
