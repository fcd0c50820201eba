"""One request's tickets: the first, and another after each failure, pause or slice."""

import time

import gevent

from llm_server.accounts.limits import holder_of, limits_of, refusal
from llm_server.cluster.placement import conversation_marks, ending_marks, ladder
from llm_server.errors import Unavailable
from llm_server.generation import Generation
from llm_server.queue.ticket import Capacity, Release, Ticket, cost_of
from llm_server.text.fitting import DEFAULT_REPLY_TOKENS
from llm_server.text.prompts import is_pausable
from llm_server.workers.dispatcher import Claim
from llm_server.workers.job import Job
from llm_server.workers.route import Route
from llm_server.workers.workshop import Workshop

_MOST_PATIENCE_SECONDS = 30


class Queueing:
    def __init__(self, shop: Workshop, job: Job) -> None:
        self.has_queued = False  # whether it has ever had to wait
        self._shop = shop
        self._job = job
        self._tickets: list[Ticket] = []
        self._paid = 0  # toward its fair share, when it made way
        self._spent: int | None = None  # set while it is making way

    def make_way(self, spent: int) -> None:
        """Its next ticket goes behind those who wait. `spent` is its whole cost so far."""
        self._spent = spent

    def wait_for_slot(self, route: Route) -> Claim:
        route.waiting_since = time.monotonic()
        timers = [
            gevent.spawn_later(after + 0.01, self._retarget) for after in route.overflow_times()
        ]
        try:
            return self._wait_for_slot(route)
        finally:
            for timer in timers:
                timer.kill(block=False)

    def _retarget(self) -> None:
        if self._tickets and (claim := self._shop.dispatcher.claims.get(self._tickets[-1].id)):
            self._shop.dispatcher.retarget(claim)

    def _wait_for_slot(self, route: Route) -> Claim:
        job, began = self._job, route.waiting_since
        # We stopped it in the middle, so it is not for us to give up on it.
        timeout = None if self._spent else self._shop.config.settings.queue_timeout
        while (candidates := route.candidates()) or (self._tickets and route.awaits_a_return()):
            claim = self._enter(self._new_ticket(route), route, candidates)
            self.has_queued = self.has_queued or not claim.decided.is_set()
            if not self._shop.dispatcher.wait(claim, began, timeout):
                raise Unavailable(
                    f"No slot came free within {timeout:g} s. The server is busy.",
                    code="queue_timeout",
                    retry_after=max(job.place.expected_start - time.monotonic(), 1),
                )
            # The backend may have failed, or been drained or removed, since the ticket named it.
            if claim.ticket.backend in dict(route.candidates()):
                return claim
        raise route.dead_end()

    def release(self, release: Release) -> None:
        """An earlier ticket is still held if the one to replace it was never admitted."""
        if self._paid:
            release = release._replace(cost=max(release.cost - self._paid, 0))
        for ticket in self._tickets:
            self._shop.dispatcher.release(ticket.id, release)

    def _enter(self, ticket: Ticket, route: Route, candidates: Capacity) -> Claim:
        job, dispatcher = self._job, self._shop.dispatcher
        ticket.aim_at(candidates)
        limits = limits_of(job.caller, self._shop.config.settings)
        limits.reserve = route.plan.most_tokens
        claim = Claim(job, ticket, route.candidates, holds_on=route.awaits_a_return)
        self._tickets.append(ticket)
        verdict = dispatcher.admit(claim, limits)
        if not verdict.arrival:
            survey, model = dispatcher.survey, ticket.model
            # A request of the caller's is on average halfway through the queue and its reply.
            everyone = survey.waiting[model] + sum(slots for _, slots in candidates)
            next_end = survey.wait_on(candidates, model, everyone) / 2
            raise refusal(
                verdict, limits, next_end, survey.wait_on(candidates, model, 1), job.caller
            )
        if ticket.key:
            self._shop.quotas.reserve(job.id, ticket.key, limits.reserve)
        return claim

    def _new_ticket(self, route: Route) -> Ticket:
        job, caller, plan = self._job, self._job.caller, route.plan
        ticket = Ticket(
            id=f"{job.id}.{len(self._tickets)}",
            request=job.id,
            owner=self._shop.dispatcher.queue.owner,
            model=plan.task.model,
            priority=caller.priority,
            client=caller.client,
            holder=holder_of(caller),
            key=caller.account,
            user=f"user {caller.user}" if caller.key and caller.key.user_header else "",
            cost=plan.prompt_tokens,
            replaces=self._tickets[-1].id if self._tickets else "",
            prompt=plan.prompt_tokens,
            size=route.size,
            patience=min(self._shop.config.settings.queue_timeout / 3, _MOST_PATIENCE_SECONDS),
            paused=self._spent is not None,
            spent=max((self._spent or 0) - self._paid, 0),
        )
        self._paid, self._spent = self._paid + ticket.spent, None
        if isinstance(plan.task, Generation):
            self._describe(ticket, plan.task, route)
        return ticket

    def _describe(self, ticket: Ticket, generation: Generation, route: Route) -> None:
        left = max(generation.max_tokens - route.made, 1)
        ticket.reply = min(left, DEFAULT_REPLY_TOKENS) * generation.choices
        ticket.cost = cost_of(0 if self._paid else ticket.prompt, ticket.reply)
        ticket.pausable = is_pausable(generation)
        if len(route.model.backends) > 1:
            ticket.marks = conversation_marks(ticket.client, generation)
            ticket.endings = ending_marks(ticket.client, generation)
            ticket.ladder = ladder(generation)
