"""One request's tickets: the first, and another after each failure, pause or slice."""

import time
from functools import partial

import gevent

from llm_server.accounts.limits import holder_of, limits_of, refusal
from llm_server.errors import Unavailable
from llm_server.queue.ticket import Capacity, Release, Ticket
from llm_server.workers.context import WorkerContext
from llm_server.workers.dispatcher import Claim
from llm_server.workers.job import Job, JobState
from llm_server.workers.runners import TaskRunner
from llm_server.workers.selector import BackendSelector

_MAX_PASS_SECONDS = 30


class Queueing:
    def __init__(self, context: WorkerContext, job: Job, runner: TaskRunner) -> None:
        self.has_queued = False  # whether the request has ever had to wait
        self._context = context
        self._job = job
        self._runner = runner
        self._tickets: list[Ticket] = []
        self._paid = 0  # what its fair share has been charged already, at its pauses
        self._spent: int | None = None  # its cost so far, while it is making way

    def make_way(self, spent: int) -> None:
        """Sends the next ticket behind those that wait. `spent` is the request's cost so far."""
        self._spent = spent

    def wait_for_slot(self, selector: BackendSelector) -> Claim:
        self._job.enter(JobState.PAUSED if self._job.attempts else JobState.QUEUED)
        selector.waiting_since = time.monotonic()
        timers = [gevent.spawn_later(at + 0.01, self._retarget) for at in selector.overflow_times()]
        try:
            return self._wait_for_slot(selector)
        finally:
            for timer in timers:
                timer.kill(block=False)

    def _retarget(self) -> None:
        dispatcher = self._context.dispatcher
        if self._tickets and (claim := dispatcher.claims.get(self._tickets[-1].id)):
            dispatcher.retarget(claim)

    def _wait_for_slot(self, selector: BackendSelector) -> Claim:
        job, context = self._job, self._context
        # A request that we have stopped in the middle never times out.
        timeout = None if self._spent else context.config.settings.queue_timeout
        while (candidates := selector.candidates()) or (
            self._tickets and selector.awaits_a_return()
        ):
            claim = self._admit(self._new_ticket(selector), selector, candidates)
            must_wait = not claim.decided.is_set()
            self.has_queued |= must_wait
            if not context.dispatcher.wait(claim, selector.waiting_since, timeout):
                raise Unavailable(
                    f"No slot came free within {timeout:g} s. The server is busy.",
                    code="queue_timeout",
                    retry_after=max(job.place.expected_start - time.monotonic(), 1),
                )
            # The backend may have failed, or been drained or removed, since the ticket named it.
            claim.backend = backend = context.cluster.backends.get(claim.ticket.backend)
            is_fresh = backend and backend.is_working and not must_wait
            if backend and (is_fresh or backend.id in dict(selector.candidates())):
                return claim
        raise selector.no_backend_error()

    def release(self, release: Release) -> None:
        """An earlier ticket is still held if the one to replace it was never admitted."""
        if self._paid:
            release = release._replace(cost=max(release.cost - self._paid, 0))
        for ticket in self._tickets:
            self._context.dispatcher.release(ticket.id, release)

    def _admit(self, ticket: Ticket, selector: BackendSelector, candidates: Capacity) -> Claim:
        job, dispatcher = self._job, self._context.dispatcher
        ticket.aim_at(candidates)
        limits = limits_of(job.caller, self._context.config.settings)
        limits.reserve = selector.plan.max_charge
        claim = Claim(job, ticket, selector.candidates, selector.awaits_a_return)
        self._tickets.append(ticket)
        result = dispatcher.admit(claim, limits)
        if not result.arrival:
            wait_for = partial(dispatcher.snapshot.wait_on, candidates, ticket.model)
            # A request of the caller's is on average halfway through the queue and its reply.
            everyone = dispatcher.snapshot.waiting[ticket.model] + sum(dict(candidates).values())
            raise refusal(result, limits, wait_for(everyone) / 2, wait_for(1), job.caller)
        if ticket.key:
            self._context.quotas.reserve(job.id, ticket.key, limits.reserve)
        return claim

    def _new_ticket(self, selector: BackendSelector) -> Ticket:
        job, caller, plan = self._job, self._job.caller, selector.plan
        ticket = Ticket(
            id=f"{job.id}.{len(self._tickets)}",
            request=job.id,
            owner=self._context.dispatcher.queue.owner,
            model=plan.task.model,
            priority=caller.priority,
            client=caller.client,
            holder=holder_of(caller),
            key=caller.account,
            user=f"user {caller.user}" if caller.key and caller.key.user_header else "",
            cost=plan.prompt_tokens,
            replaces=self._tickets[-1].id if self._tickets else "",
            prompt=plan.prompt_tokens,
            size=selector.context_tokens,
            max_pass_seconds=min(
                self._context.config.settings.queue_timeout / 3, _MAX_PASS_SECONDS
            ),
            paused=self._spent is not None,
            spent=max((self._spent or 0) - self._paid, 0),
        )
        self._paid, self._spent = self._paid + ticket.spent, None
        self._runner.describe(ticket, plan, selector.model)
        return ticket
