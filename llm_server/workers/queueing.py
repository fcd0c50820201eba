"""One request's tickets: the first, and each that replaces it after a failure or a pause."""

import time

from llm_server.accounts.limits import holder_of, limits_of, refusal
from llm_server.cluster.placement import conversation_marks, ending_marks, ladder
from llm_server.errors import Unavailable
from llm_server.queue.ticket import Capacity, Release, Ticket, cost_of
from llm_server.text.fitting import DEFAULT_REPLY_TOKENS
from llm_server.text.prompts import is_pausable
from llm_server.workers.dispatcher import Claim
from llm_server.workers.job import Job
from llm_server.workers.preparation import Plan
from llm_server.workers.route import Route
from llm_server.workers.workshop import Workshop

_MOST_PATIENCE_SECONDS = 30


class Queueing:
    def __init__(self, shop: Workshop, job: Job) -> None:
        self.has_queued = False  # whether it has ever had to wait
        self._shop = shop
        self._job = job
        self._tickets: list[Ticket] = []
        self._paid = 0  # toward its fair share, at its pauses

    def wait_for_slot(self, plan: Plan, route: Route) -> Claim:
        job, began = self._job, time.monotonic()
        is_paused = bool(job.attempts) and job.attempts[-1].is_paused
        # We stopped a paused reply, so it is not for us to give up on it.
        timeout = (
            None
            if is_paused and job.reply and job.reply.first_token
            else self._shop.config.settings.queue_timeout
        )
        while (candidates := route.candidates()) or (self._tickets and route.awaits_a_return()):
            claim = self._enter(self._new_ticket(plan, route, is_paused), plan, route, candidates)
            is_paused, self.has_queued = False, self.has_queued or not claim.decided.is_set()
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

    def _enter(self, ticket: Ticket, plan: Plan, route: Route, candidates: Capacity) -> Claim:
        job, dispatcher, generation = self._job, self._shop.dispatcher, plan.generation
        ticket.aim_at(candidates)
        limits = limits_of(job.caller, self._shop.config.settings)
        limits.reserve = plan.prompt_tokens + generation.max_tokens * generation.choices
        claim = Claim(job, ticket, route.candidates, holds_on=route.awaits_a_return)
        self._tickets.append(ticket)
        verdict = dispatcher.admit(claim, limits)
        if not verdict.arrival:
            survey, model = dispatcher.survey, ticket.model
            # A request of the caller's is on average halfway through the queue and its reply.
            everyone = survey.waiting[model] + sum(slots for _, slots in candidates)
            next_end = survey.wait_on(candidates, model, everyone) / 2
            raise refusal(verdict, limits, next_end, survey.wait_on(candidates, model, 1))
        if ticket.key:
            self._shop.quotas.charge(job.id, ticket.key, limits.reserve)
        return claim

    def _new_ticket(self, plan: Plan, route: Route, is_paused: bool) -> Ticket:
        job, caller, generation = self._job, self._job.caller, plan.generation
        made = job.reply.tokens if job.reply else 0
        spent = cost_of(plan.prompt_tokens, made) - self._paid if is_paused and made else 0
        self._paid += spent
        reply = min(max(generation.max_tokens - made, 1), DEFAULT_REPLY_TOKENS) * generation.choices
        ticket = Ticket(
            id=f"{job.id}.{len(self._tickets)}",
            request=job.id,
            owner=self._shop.dispatcher.queue.owner,
            model=generation.model,
            priority=caller.priority,
            client=caller.client,
            holder=holder_of(caller),
            key=caller.key.id if caller.key else "",
            cost=cost_of(0 if self._paid else plan.prompt_tokens, reply),
            replaces=self._tickets[-1].id if self._tickets else "",
            prompt=plan.prompt_tokens,
            reply=reply,
            size=route.size,
            patience=min(self._shop.config.settings.queue_timeout / 3, _MOST_PATIENCE_SECONDS),
            pausable=is_pausable(generation),
            paused=is_paused,
            spent=spent,
        )
        if len(route.model.backends) > 1:
            ticket.marks = conversation_marks(caller.client, generation)
            ticket.endings = ending_marks(caller.client, generation)
            ticket.ladder = ladder(generation)
        return ticket
