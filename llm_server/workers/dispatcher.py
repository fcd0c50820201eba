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
from llm_server.database.usage import day_of
from llm_server.errors import Unavailable
from llm_server.generation import Json
from llm_server.queue.backends import Finding
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.priority_queue import GRACE_SECONDS, ForeignLayout, PriorityQueue, Verdict
from llm_server.queue.survey import Survey
from llm_server.queue.ticket import Capacity, Limits, Release, Ticket
from llm_server.workers.attempt import Attempt
from llm_server.workers.job import Job

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.2


def queue_unavailable(cause: QueueUnavailable | None = None) -> Unavailable:
    is_foreign = isinstance(cause, ForeignLayout)
    why = "nodes of another release are using its Redis" if is_foreign else "Redis does not answer"
    return Unavailable(
        f"The queue is not available: {why}.",
        code="queue_unavailable",
        retry_after=GRACE_SECONDS,
    )


@dataclass(slots=True)
class Claim:
    """A ticket, as the process that owns it knows it."""

    job: Job
    ticket: Ticket
    candidates: Callable[[], Capacity]  # the backends that it could use right now
    decided: Event = field(default_factory=Event)  # it has a slot, or no backend is left for it
    moved: bool = False  # its backends or its cost have changed, and Redis may not know yet
    holds_on: Callable[[], bool] = bool  # whether to keep its place while it has no backend
    attempt: Attempt | None = None


class Dispatcher:
    def __init__(self, queue: PriorityQueue, quotas: Quotas) -> None:
        self.queue = queue
        self.claims: dict[str, Claim] = {}
        self.unreleased: dict[str, Release] = {}  # what Redis has yet to confirm
        self.survey = Survey()  # as of the last beat
        self.connected = Event()  # Redis answers and knows our tickets
        self.outage: QueueUnavailable | None = None  # the latest
        self.beat_wanted = Event()
        self._quotas = quotas
        self._pace: dict[str, list[float]] = {}

    def admit(self, claim: Claim, limits: Limits) -> Verdict:
        """Whatever this returns or raises, `release` must follow."""
        ticket = claim.ticket
        self.claims[ticket.id] = claim
        deadline = time.monotonic() + self.queue.grace
        while True:
            verdict = self._try_to_admit(claim, limits, deadline)
            if verdict and verdict.name != "recounting":
                break
            if verdict:  # Redis is back, and quotas are exact again after its short pause
                deadline = time.monotonic() + self.queue.grace
                with claim.job.waits:
                    gevent.sleep(RETRY_SECONDS)
            elif time.monotonic() >= deadline:
                raise queue_unavailable(self.outage)
        if not verdict.arrival:
            del self.claims[ticket.id]
            return verdict
        ticket.arrival = verdict.arrival
        self.claims.pop(ticket.replaces, None)
        if verdict.name == "running":
            self.grant(ticket.id, verdict.detail)
        if not claim.decided.is_set():
            claim.job.place.estimated_wait = self._place(claim, verdict.detail)
        return verdict

    def check(self, caller: Caller, limits: Limits) -> Verdict | None:
        """The limit that the caller has reached, as far as Redis can tell at once."""
        key = caller.account
        verdict = None
        if self.connected.is_set():
            with contextlib.suppress(QueueUnavailable):
                verdict = self.queue.check(key, holder_of(caller), limits, day_of(time.time()))
                if verdict and verdict.name == "unseeded":
                    self._quotas.seed(key)
                    verdict = self.queue.check(key, holder_of(caller), limits, day_of(time.time()))
        return verdict if verdict and verdict.name not in ("unseeded", "recounting") else None

    def wait(self, claim: Claim, since: float, seconds: float | None) -> bool:
        """Whether the claim was decided within that many seconds of `since`."""
        job = claim.job
        try:
            with job.waits:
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
            if claim.job.place.position and (now := self.survey.positions.get(claim.ticket.id)):
                self._place(claim, now)

    def _place(self, claim: Claim, position: int) -> float:
        """Returns the seconds that it should still wait."""
        ticket, place = claim.ticket, claim.job.place
        wait = self.survey.wait_on(ticket.backends, ticket.model, position)
        place.position, place.expected_start = position, time.monotonic() + wait
        return wait

    def _try_to_admit(self, claim: Claim, limits: Limits, deadline: float) -> Verdict | None:
        if not self.connected.is_set():
            with claim.job.waits:
                if not self.connected.wait(max(deadline - time.monotonic(), 0)):
                    return None
        try:
            verdict = self.queue.admit(claim.ticket, limits, day_of(time.time()))
            if verdict.name == "unseeded":
                self._quotas.seed(claim.ticket.key)
                return None
            if verdict.name == "unknown_owner":
                raise QueueUnavailable("it has lost our tickets")
        except QueueUnavailable as error:
            self.lost(error)
            return None
        return verdict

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

    def judge(self, backend: str, finding: Finding, rest: float = 0, witness: str = "") -> None:
        """Tell the cluster. Without Redis nothing is granted, so there is nobody to tell.

        A client that is named as the `witness` is heard only once a minute.
        """

        def tell() -> None:
            if not (witness and self.queue.throttle(f"witness:{backend}:{witness}", 1, 60)):
                self.queue.judge(backend, finding, rest)

        self._try(tell)

    def note_overfull(self, backend: str, model: str, context: int) -> None:
        self._try(lambda: self.queue.note_overfull(backend, model, context))

    def nudge(self, preempt_after: float) -> None:
        """Patience runs out and pauses fall due with no event to mark it, so those who wait ask."""
        if any(not claim.decided.is_set() for claim in self.claims.values()):
            self._try(lambda: self.queue.nudge(preempt_after))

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
                claim.job.waits.pause_if(attempt.can_pause)
            elif not any(it.is_paused and not it.first_token for it in claim.job.attempts):
                claim.job.waits.pause_if(lambda: not attempt.first_token and attempt.can_pause())

    def note_pace(self, model: str, seconds: float, tokens: int) -> None:
        sums = self._pace.setdefault(model, [0, 0, 0])
        sums[0] += 1
        sums[1] += seconds
        sums[2] += tokens

    def take_pace(self) -> dict[str, list[float]]:
        pace, self._pace = self._pace, {}
        return pace

    def lost(self, error: QueueUnavailable) -> None:
        self.outage = error.with_traceback(None)
        if self.connected.is_set():
            log.warning("Lost Redis: %s. Running replies go on.", str(error).rstrip("."))
            self.connected.clear()
            self.beat_wanted.set()

    def listen(self, on_message: Callable[[Json], None]) -> None:
        """Take one message from the inbox, where grants arrive the moment that a slot frees."""
        self.connected.wait()
        try:
            message = self.queue.receive()
        except QueueUnavailable as error:
            self.lost(error)
            return
        if message and "grant" in message:
            self.grant(message["grant"], message["backend"])
        elif message and "pause" in message:
            self.pause(message["pause"], message["only_unstarted"])
        elif message:
            on_message(message)
