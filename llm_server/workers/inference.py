"""The one path of every generation: prepare, wait for a slot, run, fail over, finish."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass, replace

from llm_server.accounts.limits import holder_of, limits_of, refusal
from llm_server.accounts.quotas import Quotas
from llm_server.cluster.backend import Backend
from llm_server.cluster.cluster import Cluster
from llm_server.cluster.model import Model
from llm_server.cluster.placement import conversation_marks
from llm_server.config.live import LiveConfig
from llm_server.errors import (
    MALFORMED,
    Aborted,
    BackendError,
    Cancelled,
    ContextTooLong,
    GenerationFailed,
    InvalidRequest,
    ServerError,
    Unavailable,
)
from llm_server.generation import Failed, Finished, Generation
from llm_server.llm.base import LLMBackend
from llm_server.metrics import Metrics
from llm_server.queue.ticket import Capacity, Release, Ticket, cost_of
from llm_server.text.fitting import DEFAULT_REPLY_TOKENS, estimate_tokens, shortened
from llm_server.text.prompts import flattened
from llm_server.text.reply import Reply
from llm_server.wire.failures import NoChatTemplate, Unreachable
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
        self._failed: Backend | None = None
        self._failure: BackendError | None = None

    def run(self) -> None:
        """Ends, whatever happens, with the ticket released, one row logged and a last event."""
        job = self._job
        error = None
        try:
            with job.interruptible():
                generation = self._shop.preparer.prepare(
                    job, self._model, self._shop.config.settings
                )
            job.reply = Reply(generation)
            self._generate(job.reply)
        except Exception as problem:
            error = as_server_error(problem, job)
        self._finish(error)

    def _generate(self, reply: Reply) -> None:
        while True:
            backend = self._wait_for_slot(reply)
            began, earlier_tokens = time.monotonic(), reply.tokens
            try:
                self._run_on(backend, reply)
                backend.note_success(reply.tokens - earlier_tokens, time.monotonic() - began)
                return
            except BackendError as failure:
                if reply.is_complete or reply.end_at_length():
                    return  # it died with nothing left to say
                self._fail_over(backend, failure, reply)

    # Waiting

    def _wait_for_slot(self, reply: Reply) -> Backend:
        job = self._job
        began = time.monotonic()
        timeout = self._shop.config.settings.queue_timeout
        while candidates := self._candidates():
            claim = self._enter_queue(reply.generation, candidates)
            try:
                with job.interruptible():
                    in_time = claim.decided.wait(max(began + timeout - time.monotonic(), 0))
            finally:
                job.position = 0
                job.queue_time = job.queue_time if job.started else time.monotonic() - began
            if not in_time:
                raise Unavailable(
                    f"No slot came free within {timeout:g} s. The server is busy.",
                    code="queue_timeout",
                    retry_after=max(job.expected_start - time.monotonic(), 1),
                )
            # The backend may have failed, or been drained or removed, since the ticket named it.
            if claim.ticket.backend in dict(self._candidates()):
                return self._shop.cluster.backends[claim.ticket.backend]
        raise self._gave_up() if self._failure else self._current_model().unavailable()

    def _current_model(self) -> Model:
        return self._shop.cluster.models.get(self._model.name) or replace(self._model, backends=())

    def _candidates(self) -> Capacity:
        usable = self._current_model().usable(self._can_take_over if self._failed else None)
        return [(backend.id, backend.slots) for backend in usable]

    def _can_take_over(self, backend: Backend) -> bool:
        reply, engine = self._job.reply, backend.engine
        if backend is self._failed or reply is None or engine is None:
            return False
        return reply.first_token is None or engine.can_continue(reply.generation)

    def _enter_queue(self, generation: Generation, candidates: Capacity) -> Claim:
        job, dispatcher = self._job, self._shop.dispatcher
        prompt_tokens = estimate_tokens(generation)
        ticket = self._new_ticket(generation, prompt_tokens)
        ticket.aim_at(candidates)
        limits = limits_of(job.caller, self._shop.config.settings)
        limits.reserve = prompt_tokens + generation.max_tokens * generation.choices
        claim = Claim(job, ticket, self._candidates)
        self._tickets.append(ticket)
        verdict = dispatcher.admit(claim, limits)

        survey, slots = dispatcher.survey, sum(slots for _, slots in candidates)
        if not verdict.arrival:
            # A request of the caller's is on average halfway through the queue and its reply.
            next_end = survey.wait(ticket.model, survey.waiting[ticket.model] + slots, slots) / 2
            raise refusal(verdict, limits, next_end, survey.wait(ticket.model, 1, slots))
        if ticket.key:
            self._shop.quotas.charge(job.id, ticket.key, limits.reserve)
        if not claim.decided.is_set():
            job.position = verdict.detail
            job.estimated_wait = survey.wait(ticket.model, job.position, slots)
            job.expected_start = time.monotonic() + job.estimated_wait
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

    # Running

    def _run_on(self, backend: Backend, reply: Reply) -> None:
        job, engine = self._job, backend.engine
        assert engine, "a usable backend has been probed"
        job.started = job.started or time.monotonic()
        job.backend_label, job.backend_url = backend.label, backend.settings.address
        while True:
            try:
                self._stream(engine, reply)
                return
            except InvalidRequest as refused:
                job.backend_status = 400
                reply.generation = self._second_try(reply, refused)

    def _second_try(self, reply: Reply, refused: InvalidRequest) -> Generation:
        """The request in a form that the engine may take; or else its refusal is raised."""
        generation = reply.generation
        if reply.first_token is not None:
            raise GenerationFailed(f"The reply was cut off. {refused}", retry_after=1)
        if isinstance(refused, NoChatTemplate) and generation.messages is not None:
            return flattened(generation)
        trimmable = isinstance(refused, ContextTooLong) and generation.trim
        if trimmable and (shorter := shortened(generation)):
            return shorter
        raise refused

    def _stream(self, engine: LLMBackend, reply: Reply) -> None:
        job, settings = self._job, self._shop.config.settings
        generation = reply.next_leg()
        reply.expect_stops(from_engine=engine.enforces(generation.stop))
        streaming, silence = job.heartbeat is not None, settings.silence_timeout
        patience = settings.first_token_timeout
        try:
            with job.interruptible(), closing(engine.generate(generation)) as deltas:
                job.deadline = time.monotonic() + patience
                for delta in deltas:
                    job.backend_status = 200
                    if reply.add(delta):
                        patience = silence
                        job.deadline = time.monotonic() + silence
                    if streaming and (delta.text or delta.extra or delta.logprobs):
                        job.emit(delta)
                    if reply.overrun:
                        break
        except TimeoutError:
            raise BackendError(f"sent no token for {patience:g} s") from None
        except MALFORMED as problem:
            detail = type(problem).__name__  # its message could quote users' text
            raise BackendError("sent an event of the wrong shape", detail) from None
        if not reply.is_concluded:
            raise BackendError("ended its answer before the reply was finished")

    # Failing over

    def _fail_over(self, backend: Backend, failure: BackendError, reply: Reply) -> None:
        """Returns if another backend is to be tried."""
        self._job.backend_status = failure.status
        first, self._failure = self._failed, failure
        if first and not isinstance(failure, Unreachable):
            log.warning("Request %s failed twice: %s %s.", self._job.id, backend.label, failure)
            first.pardon()
        else:
            backend.note_failure(failure)
        self._shop.cluster.update()
        self._failed = backend
        resumable = reply.first_token is None or reply.can_continue
        if first or not failure.worth_retrying or not resumable or not self._candidates():
            raise self._gave_up()
        self._shop.metrics.count_failover(self._model.name)

    def _gave_up(self) -> GenerationFailed:
        began = self._job.reply and self._job.reply.first_token
        what = "The reply was cut off" if began else "The generation failed"
        return GenerationFailed(f"{what}: the backend {self._failure}.", retry_after=1)

    # Finishing

    def _finish(self, error: ServerError | None) -> None:
        job, shop = self._job, self._shop
        reply = job.reply or Reply(job.generation)
        for delta in reply.flush():
            if job.heartbeat is not None:
                job.emit(delta)
        try:
            result = Finished(reply.choices(), reply.usage())
        except MALFORMED:
            result = Finished([], reply.usage())
            error = GenerationFailed("The backend sent a tool call or logprobs of the wrong shape.")
        prompt_tokens, tokens = result.usage["prompt_tokens"], result.usage["completion_tokens"]
        # A request counts once an engine has worked on it, unless it failed with nothing to show.
        counts = bool(job.started) and (not error or isinstance(error, Cancelled) or tokens > 0)
        release = Release(cost_of(prompt_tokens, tokens), prompt_tokens + tokens)
        if not counts:
            release = Release()
        if job.caller.key:
            shop.quotas.charge(job.id, job.caller.key.id, release.tokens)
        if counts and job.started:
            shop.dispatcher.note_pace(job.model, time.monotonic() - job.started, tokens)
        shop.recorder.record(job, error, result if counts else None)
        # Before the last event, so that the client's next request finds its place free. An earlier
        # ticket is still held if the one to replace it was never admitted.
        for ticket in self._tickets:
            shop.dispatcher.release(ticket.id, release)
        job.end(Failed(error) if error and not isinstance(error, Aborted) else result)
