"""One request's tickets: the first, and another after each failure, pause or slice."""

import time
from functools import partial

import gevent

from llm_server.accounts.limits import limits_of, refusal
from llm_server.accounts.prompt_cache import WAIVED_SHARE
from llm_server.cluster.model import Model
from llm_server.errors import Unavailable
from llm_server.queue.ticket import Capacity, Release, Ticket
from llm_server.workers.context import WorkerContext
from llm_server.workers.dispatcher import Claim
from llm_server.workers.job import Job, JobState, WaitReason
from llm_server.workers.runners import TaskRunner
from llm_server.workers.selector import BackendSelector

_OUT_OF_QUOTA = ("daily_tokens", "set_aside", "uses")
_MAX_PASS_SECONDS = 30
_MEMORY_SHARE = 0.8  # of `queue_timeout`, so that no request times out while it is held for memory


def _shortage(model: Model, candidates: Capacity) -> WaitReason:
    wanted = dict(candidates)
    backends = [backend for backend in model.backends if backend.id in wanted]
    if all(backend.is_circuit_open for backend in backends):
        return "backend"
    must_load = all(it.swaps_models and it.stats.current_model != model.pool for it in backends)
    return "load" if must_load else "slot"


class Queueing:
    def __init__(self, context: WorkerContext, job: Job, runner: TaskRunner) -> None:
        self.has_waited = False  # whether the request has ever had to wait
        self._context = context
        self._job = job
        self._runner = runner
        self._tickets: list[Ticket] = []
        self._cost_charged = 0  # to its fair share, at earlier pauses
        self._cost_at_pause: int | None = None  # It is set while the request makes way.

    def make_way(self, spent: int) -> None:
        """Sends the next ticket behind those that wait. `spent` is the request's cost so far."""
        self._cost_at_pause = spent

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
        timeout = None if self._cost_at_pause else context.config.settings.queue_timeout
        while (candidates := selector.candidates()) or (
            self._tickets and selector.expects_recovery()
        ):
            claim = self._admit(self._new_ticket(selector), selector, candidates)
            must_wait = not claim.decided.is_set()
            if must_wait:
                self.has_waited, claim.awaits = True, _shortage(selector.model, candidates)
            if not context.dispatcher.wait(claim, selector.waiting_since, timeout):
                raise Unavailable(
                    f"No slot came free within {timeout:g} s. The server is busy.",
                    code="queue_timeout",
                    retry_after=max(job.place.expected_start - time.monotonic(), 1),
                )
            # The backend may have failed, or been drained or removed, since the ticket named it.
            claim.backend = backend = context.cluster.backends.get(claim.ticket.backend)
            was_granted_at_once = backend and backend.is_working and not must_wait
            if backend and (was_granted_at_once or backend.id in dict(selector.candidates())):
                return claim
        raise selector.no_backend_error()

    def release(self, release: Release) -> None:
        """An earlier ticket is still held if the one to replace it was never admitted."""
        if self._cost_charged:
            release = release._replace(cost=max(release.cost - self._cost_charged, 0))
        for ticket in self._tickets:
            self._context.dispatcher.release(ticket.id, release)

    def _admit(self, ticket: Ticket, selector: BackendSelector, candidates: Capacity) -> Claim:
        job, dispatcher = self._job, self._context.dispatcher
        ticket.aim_at(candidates)
        limits = limits_of(job.caller, self._context.config.settings)
        ticket.holder = limits.holder
        limits.reserve, limits.waived_share = selector.plan.max_charge, WAIVED_SHARE
        if job.is_out_of_quota:
            limits.drop_quotas()
        claim = Claim(job, ticket, selector.candidates, selector.expects_recovery)
        claim.is_pausable = ticket.pause_cost != "refused"
        self._tickets.append(ticket)
        # A request that has begun keeps its place through an outage of Redis, as waiting ones do.
        patience = self._context.config.settings.queue_timeout if ticket.replaces else 0
        result = dispatcher.admit(claim, limits, patience)
        if result.name in _OUT_OF_QUOTA and selector.keep_to_free_gpus():
            return self._admit(self._tickets.pop(), selector, selector.candidates())
        if not result.arrival:
            wait_for = partial(dispatcher.snapshot.wait_on, candidates, ticket.model)
            # A request of the caller's is on average halfway through the queue and its reply.
            everyone = dispatcher.snapshot.waiting[ticket.model] + sum(dict(candidates).values())
            raise refusal(result, limits, wait_for(everyone) / 2, wait_for(1), job.caller)
        if ticket.key:
            self._context.quotas.reserve(job.id, job.caller.accounts, limits.reserve)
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
            key=caller.account,
            key_account=caller.key_account,
            user=f"user {caller.user}" if caller.key and caller.key.user_header else "",
            cost=plan.prompt_tokens,
            replaces=self._tickets[-1].id if self._tickets else "",
            prompt=plan.prompt_tokens,
            size=selector.context_tokens,
            max_pass_seconds=min(
                self._context.config.settings.queue_timeout / 3, _MAX_PASS_SECONDS
            ),
            max_memory_wait=_MEMORY_SHARE * self._context.config.settings.queue_timeout,
            paused=self._cost_at_pause is not None,
            spent=max((self._cost_at_pause or 0) - self._cost_charged, 0),
        )
        self._cost_charged, self._cost_at_pause = self._cost_charged + ticket.spent, None
        model = selector.model
        ticket.own_backends = [backend.id for backend in model.backends if caller.lends(backend)]
        self._runner.describe(ticket, plan, model)
        return ticket
