"""The one path of every generation: prepare, wait for a slot, run, fail over, finish."""

import logging
import time
from dataclasses import dataclass, replace

from llm_server.accounts.limits import holder_of, limits_of, refusal
from llm_server.accounts.quotas import Quotas
from llm_server.cluster.backend import Backend
from llm_server.cluster.cluster import Cluster
from llm_server.cluster.model import Model
from llm_server.cluster.placement import conversation_marks
from llm_server.config.live import LiveConfig
from llm_server.errors import (
    Aborted,
    BackendError,
    Cancelled,
    GenerationFailed,
    ServerError,
    Unavailable,
)
from llm_server.events import Failed
from llm_server.generation import Generation
from llm_server.metrics import Metrics
from llm_server.queue.ticket import Capacity, Release, Ticket, cost_of
from llm_server.text.fitting import DEFAULT_REPLY_TOKENS, Sized
from llm_server.text.reply import Reply
from llm_server.wire.failures import Unreachable
from llm_server.workers.attempt import Attempt
from llm_server.workers.dispatcher import Claim, Dispatcher
from llm_server.workers.job import Job, as_server_error
from llm_server.workers.preparation import Preparer
from llm_server.workers.recorder import Recorder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workshop:
    """What all the inference workers of a process share."""

    config: LiveConfig
    cluster: Cluster
    preparer: Preparer
    dispatcher: Dispatcher
    quotas: Quotas
    recorder: Recorder
    metrics: Metrics


class InferenceWorker:
    def __init__(self, shop: Workshop, job: Job, model: Model) -> None:
        self._shop = shop
        self._job = job
        self._model = model
        self._tickets: list[Ticket] = []
        self._failed: list[Attempt] = []

    def run(self) -> None:
        """Ends, whatever happens, with the ticket released, one row logged and a last event."""
        job = self._job
        error = None
        try:
            with job.waits:
                sized = self._shop.preparer.plan(job, self._model, self._shop.config.settings)
            job.reply = Reply(sized.generation)
            self._generate(sized, job.reply)
        except Exception as problem:
            error = as_server_error(problem, job)
        self._finish(error)

    def _generate(self, sized: Sized, reply: Reply) -> None:
        job = self._job
        while True:
            backend = self._wait_for_slot(sized)
            job.attempts.append(attempt := Attempt(backend, reply, self._shop.config.settings))
            attempt.run(job.waits, job.mailbox if job.heartbeat else None)
            if not attempt.failure:
                backend.note_success(attempt.tokens, time.monotonic() - attempt.began)
                return
            self._fail_over(attempt, attempt.failure, reply)

    # Waiting

    def _wait_for_slot(self, sized: Sized) -> Backend:
        job = self._job
        began = time.monotonic()
        timeout = self._shop.config.settings.queue_timeout
        while candidates := self._candidates():
            claim = self._enter_queue(sized, candidates)
            if not self._shop.dispatcher.wait(claim, began, timeout):
                raise Unavailable(
                    f"No slot came free within {timeout:g} s. The server is busy.",
                    code="queue_timeout",
                    retry_after=max(job.place.expected_start - time.monotonic(), 1),
                )
            # The backend may have failed, or been drained or removed, since the ticket named it.
            if claim.ticket.backend in dict(self._candidates()):
                return self._shop.cluster.backends[claim.ticket.backend]
        raise self._gave_up() if self._failed else self._current_model().unavailable()

    def _current_model(self) -> Model:
        return self._shop.cluster.models.get(self._model.name) or replace(self._model, backends=())

    def _candidates(self) -> Capacity:
        usable = self._current_model().usable(self._can_take_over if self._failed else None)
        return [(backend.id, backend.slots) for backend in usable]

    def _can_take_over(self, backend: Backend) -> bool:
        reply, engine = self._job.reply, backend.engine
        if backend is self._failed[0].backend or reply is None or engine is None:
            return False
        return reply.first_token is None or engine.can_continue(reply.generation)

    def _enter_queue(self, sized: Sized, candidates: Capacity) -> Claim:
        job, dispatcher = self._job, self._shop.dispatcher
        generation, prompt_tokens = sized
        ticket = self._new_ticket(generation, prompt_tokens)
        ticket.aim_at(candidates)
        limits = limits_of(job.caller, self._shop.config.settings)
        limits.reserve = prompt_tokens + generation.max_tokens * generation.choices
        claim = Claim(job, ticket, self._candidates)
        self._tickets.append(ticket)
        verdict = dispatcher.admit(claim, limits)

        if not verdict.arrival:
            survey, slots = dispatcher.survey, sum(slots for _, slots in candidates)
            # A request of the caller's is on average halfway through the queue and its reply.
            next_end = survey.wait(ticket.model, survey.waiting[ticket.model] + slots, slots) / 2
            raise refusal(verdict, limits, next_end, survey.wait(ticket.model, 1, slots))
        if ticket.key:
            self._shop.quotas.charge(job.id, ticket.key, limits.reserve)
        return claim

    def _new_ticket(self, generation: Generation, prompt_tokens: int) -> Ticket:
        job, caller = self._job, self._job.caller
        output_tokens = min(generation.max_tokens, DEFAULT_REPLY_TOKENS) * generation.choices
        has_choice = len(self._model.backends) > 1
        return Ticket(
            id=f"{job.id}.{len(self._tickets)}",
            request=job.id,
            owner=self._shop.dispatcher.queue.owner,
            model=self._model.name,
            priority=caller.priority,
            client=caller.client,
            holder=holder_of(caller),
            key=caller.key.id if caller.key else "",
            cost=cost_of(prompt_tokens, output_tokens),
            marks=conversation_marks(caller.client, generation) if has_choice else [],
            replaces=self._tickets[-1].id if self._tickets else "",
        )

    # Failing over

    def _fail_over(self, attempt: Attempt, failure: BackendError, reply: Reply) -> None:
        """Returns if another backend is to be tried."""
        backend, first = attempt.backend, self._failed[0].backend if self._failed else None
        self._failed.append(attempt)
        if first and not isinstance(failure, Unreachable):
            log.warning("Request %s failed twice: %s %s.", self._job.id, backend.label, failure)
            first.pardon()
        else:
            backend.note_failure(failure)
        self._shop.cluster.update()
        resumable = reply.first_token is None or reply.can_continue
        if first or not failure.worth_retrying or not resumable or not self._candidates():
            raise self._gave_up()
        self._shop.metrics.count_failover(self._model.name)

    def _gave_up(self) -> GenerationFailed:
        began = self._job.reply and self._job.reply.first_token
        what = "The reply was cut off" if began else "The generation failed"
        return GenerationFailed(f"{what}: the backend {self._failed[-1].failure}.", retry_after=1)

    # Finishing

    def _finish(self, error: ServerError | None) -> None:
        job, shop = self._job, self._shop
        reply = job.reply or Reply(job.generation)
        failure = None if isinstance(error, Aborted) else error
        result = reply.finish(failed=failure is not None)
        prompt_tokens, tokens = result.usage.input, result.usage.output
        # A request counts once an engine has worked on it, unless it failed with nothing to show.
        counts = bool(job.attempts) and (not error or isinstance(error, Cancelled) or tokens > 0)
        release = Release(cost_of(prompt_tokens, tokens), prompt_tokens + tokens)
        if not counts:
            release = Release()
        if job.caller.key:
            shop.quotas.charge(job.id, job.caller.key.id, release.tokens)
        if counts:
            shop.dispatcher.note_pace(job.model, time.monotonic() - job.attempts[0].began, tokens)
        shop.recorder.record(job, error, result if counts else None)
        # Before the last event, so that the client's next request finds its place free. An earlier
        # ticket is still held if the one to replace it was never admitted.
        for ticket in self._tickets:
            shop.dispatcher.release(ticket.id, release)
        last_pieces = reply.news if job.heartbeat else ()
        job.mailbox.close(*last_pieces, Failed(failure) if failure else result)
