"""Renews this process's lease, reconciles its tickets with Redis, and reports their progress."""

import contextlib
import logging
import time
from collections import defaultdict
from dataclasses import replace
from itertools import islice

from llm_server.accounts.quotas import Quotas
from llm_server.cluster.backend import Changes
from llm_server.cluster.cluster import Cluster
from llm_server.queue.backends import Registration
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.snapshot import Throughput
from llm_server.queue.ticket import Release, cost_of
from llm_server.workers.attempt import Attempt
from llm_server.workers.dispatcher import RETRY_SECONDS, Claim, Dispatcher

log = logging.getLogger(__name__)

_RESTORE_BATCH = 1000  # tickets in one script, so that Redis keeps answering others
# Checking every ticket is spread out to this rate, so that a long queue makes no request dearer.
_AUDITED_PER_SECOND = 400


class Heartbeat:
    def __init__(self, dispatcher: Dispatcher, quotas: Quotas, cluster: Cluster) -> None:
        self._dispatcher = dispatcher
        self._queue = dispatcher.queue
        self._quotas = quotas
        self._cluster = cluster
        self._has_run = False
        self._must_restore = True
        self._warned = False
        self._next_audit = 0.0
        self._shared_default = ""

    def wait_and_beat(self) -> None:
        dispatcher = self._dispatcher
        pause = self._queue.beat_seconds if dispatcher.connected.is_set() else RETRY_SECONDS
        if dispatcher.beat_wanted.wait(pause) or not dispatcher.connected.is_set():
            self._next_audit = 0  # the backends have changed, or a message may have been lost
        dispatcher.beat_wanted.clear()
        self.beat()

    def beat(self) -> None:
        now = time.monotonic()
        if audit := now >= self._next_audit:
            self._next_audit = now + len(self._dispatcher.claims) / _AUDITED_PER_SECOND
        try:
            if self._queue.inspect():
                log.warning("Redis has lost a key of ours. The queue is being rebuilt.")
            self._register()
            self._renew(audit)
            self._release_leftovers()
            self._quotas.settle()
            self._take_snapshot(audit)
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

    def _register(self) -> None:
        cluster = self._cluster
        told = {backend: replace(backend.changes) for backend in cluster.backends.values()}
        # The cluster's default stands, unless it has none of this config's backends.
        chosen = cluster.defaults.get("chat", "")
        replaced = "" if self._shared_default == chosen else self._shared_default
        registrations = [Registration.of(backend, changes) for backend, changes in told.items()]
        self._shared_default = self._queue.register_backends(registrations, chosen, replaced)
        for backend, changes in told.items():
            if backend.changes == changes:
                backend.changes = Changes()
        cluster.adopt_default(self._shared_default)

    def _admitted(self) -> list[Claim]:
        return [claim for claim in self._dispatcher.claims.values() if claim.ticket.arrival]

    def _renew(self, audit: bool) -> None:
        admitted = self._admitted() if audit else []  # first: Redis's answer cannot have later ones
        _retarget(admitted)
        _update_costs(admitted)
        owned = self._queue.beat(self._dispatcher.take_throughput(), list_tickets=audit)
        if owned is None or self._must_restore:
            self._must_restore = True
            self._restore_all()
            self._must_restore = False
            return
        for ticket_id, backend in owned.items():
            if ticket_id not in self._dispatcher.claims:
                self._dispatcher.unreleased.setdefault(ticket_id, Release())
            elif backend:  # in case its message was lost with a connection
                self._dispatcher.grant(ticket_id, backend)
        self._restore([claim for claim in admitted if claim.moved or claim.ticket.id not in owned])

    def _release_leftovers(self) -> None:
        unreleased = self._dispatcher.unreleased
        for ticket_id, release in list(unreleased.items()):
            self._queue.release(ticket_id, release)
            unreleased.pop(ticket_id, None)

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

    def _take_snapshot(self, audit: bool) -> None:
        """One call tells every waiting client of this process its place. Only streams show it."""
        claims = self._dispatcher.claims.values()
        waiting = [
            claim
            for claim in claims
            if claim.job.place.position and (audit or claim.job.keep_alive_seconds)
        ]
        backends = list(self._cluster.backends)
        self._dispatcher.snapshot = self._queue.snapshot(backends, positions=bool(waiting))
        self._cluster.adopt(self._dispatcher.snapshot.backend_stats)
        self._dispatcher.update_places(waiting)


def _retarget(claims: list[Claim]) -> None:
    for claim in claims:
        if claim.decided.is_set():
            continue
        ticket, candidates = claim.ticket, claim.candidates()
        if not candidates and not claim.expects_recovery():
            claim.decided.set()
        elif candidates != ticket.backends:
            lane = ticket.lane
            ticket.aim_at(candidates)
            claim.moved |= ticket.lane != lane


def _update_costs(claims: list[Claim]) -> None:
    """Raises the estimated cost of each reply that has outgrown it."""
    for claim in claims:
        ticket = claim.ticket
        if claim.attempt and (more := claim.attempt.tokens - ticket.reply) > 0:
            ticket.reply += more
            ticket.cost += cost_of(0, more)
            claim.moved = True


_LONG_REPLY_TOKENS = 1024
_SHORT_QUEUE = 200  # in a longer one the running replies hardly matter, and asking is dear


def report_progress(dispatcher: Dispatcher) -> None:
    if not dispatcher.connected.is_set() or dispatcher.snapshot.waiting.total() > _SHORT_QUEUE:
        return
    ends: dict[str, list[float]] = defaultdict(list)
    waiting = []
    for claim in dispatcher.claims.values():
        throughput = dispatcher.snapshot.throughput.get(claim.ticket.model, Throughput())
        if claim.attempt and (left := _seconds_left(claim, claim.attempt, throughput)):
            ends[claim.ticket.backend].append(left)
        elif claim.job.place.position and claim.job.keep_alive_seconds:
            waiting.append(claim)
    with contextlib.suppress(QueueUnavailable):  # the heartbeat reports an outage
        if ends:
            dispatcher.queue.report_eta(ends)
        if waiting:
            backends = list(dispatcher.snapshot.running)
            dispatcher.snapshot = dispatcher.queue.snapshot(backends, positions=True)
            dispatcher.update_places(waiting)


def _seconds_left(claim: Claim, attempt: Attempt, throughput: Throughput) -> float | None:
    """A reply is assumed to have the usual length until it exceeds that, and then to be long."""
    if not (reply := claim.job.reply) or not attempt.first_token or attempt.tokens < 2:
        return None
    made = reply.tokens / reply.generation.choices
    usual = throughput.tokens / max(throughput.requests, 1)
    # In steps, since a length that grew with the reply would make the wait count up.
    length = usual if made < usual else max(_LONG_REPLY_TOKENS, 2 ** int(made).bit_length())
    seconds = time.monotonic() - attempt.first_token
    step = seconds / (attempt.tokens - 1) * reply.generation.choices
    return (min(length, reply.generation.max_tokens) - made) * step


def report_pause_costs(dispatcher: Dispatcher) -> None:
    """What a pause would lose changes as a reply goes from reasoning to text to calls."""
    changed = []
    for claim in dispatcher.claims.values():
        if claim.is_pausable and claim.attempt and claim.attempt.first_token:
            earlier, claim.ticket.pause_cost = claim.ticket.pause_cost, claim.attempt.pause_cost()
            if claim.ticket.pause_cost != earlier:
                changed.append(claim.ticket)
    if changed:
        dispatcher.call_if_connected(dispatcher.queue.restore, changed)
