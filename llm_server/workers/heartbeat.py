"""Renews this process's lease, and makes Redis agree with it about its tickets."""

import logging
import time
from itertools import islice

from llm_server.cluster.cluster import Cluster
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.priority_queue import BEAT_SECONDS
from llm_server.queue.ticket import Release
from llm_server.workers.dispatcher import RETRY_SECONDS, Claim, Dispatcher
from llm_server.workers.quotas import Quotas

log = logging.getLogger(__name__)

_RESTORE_BATCH = 1000  # tickets in one script, so that Redis keeps answering others


class Heartbeat:
    def __init__(self, dispatcher: Dispatcher, quotas: Quotas, cluster: Cluster) -> None:
        self._dispatcher = dispatcher
        self._queue = dispatcher.queue
        self._quotas = quotas
        self._cluster = cluster
        self._pace: dict[str, list[float]] = {}
        self._has_run = False
        self._must_restore = True
        self._warned = False

    def note_pace(self, model: str, seconds: float, tokens: int) -> None:
        sums = self._pace.setdefault(model, [0, 0, 0])
        sums[0] += 1
        sums[1] += seconds
        sums[2] += tokens

    def wait_and_beat(self) -> None:
        dispatcher = self._dispatcher
        dispatcher.beat_wanted.wait(
            BEAT_SECONDS if dispatcher.connected.is_set() else RETRY_SECONDS
        )
        dispatcher.beat_wanted.clear()
        self.beat()

    def beat(self) -> None:
        try:
            self._retarget()
            self._reconcile()
            self._quotas.settle()
            self._survey()
        except QueueUnavailable as error:
            if not self._has_run and not self._warned:
                log.warning("Waiting for Redis: %s", error)
            self._warned = True
            self._dispatcher.lost(error)
            return
        if not self._dispatcher.connected.is_set():
            if self._has_run or self._warned:
                log.info("Redis is back.")
            self._has_run = True
            self._dispatcher.connected.set()

    def _admitted(self) -> list[Claim]:
        return [claim for claim in self._dispatcher.claims.values() if claim.ticket.arrival]

    def _retarget(self) -> None:
        """Point waiting tickets at the backends that are usable now."""
        for claim in self._admitted():
            if claim.decided.is_set():
                continue
            if not (candidates := claim.candidates()):
                claim.decided.set()
            elif candidates != claim.ticket.backends:
                claim.ticket.aim_at(candidates)
                claim.moved = True

    def _reconcile(self) -> None:
        dispatcher = self._dispatcher
        admitted = self._admitted()  # taken first: Redis's answer cannot include later ones
        pace, self._pace = self._pace, {}
        owned = self._queue.beat(pace)
        if owned is None or self._must_restore:
            self._must_restore = True
            self._restore_all()
            self._must_restore = False
            return
        for ticket_id, backend in owned.items():
            if ticket_id not in dispatcher.claims:
                dispatcher.unreleased.setdefault(ticket_id, Release())
            elif backend:  # in case its message was lost with a connection
                dispatcher.grant(ticket_id, backend)
        for ticket_id, release in list(dispatcher.unreleased.items()):
            self._queue.release(ticket_id, release)
            dispatcher.unreleased.pop(ticket_id, None)
        self._restore([claim for claim in admitted if claim.moved or claim.ticket.id not in owned])

    def _restore_all(self) -> None:
        claims = self._admitted()
        running = [claim.ticket for claim in claims if claim.ticket.backend]
        with self._quotas.restoring() as charges:
            self._queue.restore(running, charges, first_start=not self._has_run)
        self._restore([claim for claim in claims if not claim.ticket.backend])

    def _restore(self, claims: list[Claim]) -> None:
        alive = (claim for claim in claims if claim.ticket.id in self._dispatcher.claims)
        while batch := list(islice(alive, _RESTORE_BATCH)):
            self._queue.restore(claim.ticket for claim in batch)
            for claim in batch:
                claim.moved = False

    def _survey(self) -> None:
        """One call tells every waiting client of this process its place."""
        waiting = [claim for claim in self._admitted() if not claim.decided.is_set()]
        survey = self._queue.survey(list(self._cluster.backends), positions=bool(waiting))
        self._dispatcher.survey = survey
        now = time.monotonic()
        for claim in waiting:
            ticket, job = claim.ticket, claim.job
            if job.position and (position := survey.positions.get(ticket.id)):
                slots = sum(slots for _, slots in ticket.backends)
                job.position = position
                job.expected_start = now + survey.wait(ticket.model, position, slots)
