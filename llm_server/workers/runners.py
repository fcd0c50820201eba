"""What differs between the kinds of task, so that the inference worker need not know them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from llm_server.cluster.backend import Backend
from llm_server.cluster.capabilities import Requirements
from llm_server.cluster.model import Model
from llm_server.cluster.prefix_hashes import PromptHashes
from llm_server.errors import Cancelled, ServerError
from llm_server.events import Finished, Usage
from llm_server.generation import Generation
from llm_server.queue.ticket import Ticket, cost_of
from llm_server.tasks import Batch, Outputs, Rerank
from llm_server.text.batches import sizes, slices
from llm_server.text.fitting import DEFAULT_REPLY_TOKENS
from llm_server.text.reply import Reply
from llm_server.workers.attempt import Attempt, Completed, Preempted, Rejected
from llm_server.workers.batch_attempt import BatchAttempt
from llm_server.workers.context import WorkerContext
from llm_server.workers.generation_attempt import GenerationAttempt
from llm_server.workers.job import Job
from llm_server.workers.preparation import Plan

_REFUSAL_SECONDS = 30
_NOTABLE_TOKENS = 256  # A shorter prompt leaves too little in an engine's memory to follow.


class TaskRunner(ABC):
    def __init__(self, context: WorkerContext, job: Job) -> None:
        self._context = context
        self._job = job

    @staticmethod
    def of(context: WorkerContext, job: Job) -> "TaskRunner":
        return (GenerationRunner if job.task.kind == "chat" else BatchRunner)(context, job)

    @abstractmethod
    def plans(self, model: Model) -> Iterator[Plan]:
        """Yields a plan for each turn in the queue that the task needs."""

    @abstractmethod
    def can_go_on(self, backend: Backend) -> bool:
        """Tells whether that backend could add to what has been made so far."""

    @abstractmethod
    def new_attempt(self, backend: Backend, model: Model, plan: Plan, limit: int | None) -> Attempt:
        """`limit` is the most tokens that a budget leaves for the reply."""

    @abstractmethod
    def cost_so_far(self, plan: Plan) -> int: ...

    @abstractmethod
    def result(self, error: ServerError | None) -> Finished: ...

    def describe(self, ticket: Ticket, plan: Plan, model: Model) -> None:  # noqa: B027
        """Adds what the queue should know of this kind of task."""


class GenerationRunner(TaskRunner):
    def plans(self, model: Model) -> Iterator[Plan]:
        job, context, settings = self._job, self._context, self._context.config.settings
        with job.scope:
            plan = context.preparer.plan(job, model, settings)
        generation = _generation(plan)
        # A stream that nobody watches is read rarely, which a very short timeout would misread.
        generation.is_live = (
            bool(job.keep_alive_seconds or job.genkey) or settings.silence_timeout <= 1
        )
        if not settings.share_prompt_cache:
            generation.cache_salt = context.prompt_cache.salt_of(job.caller)
        job.reply = Reply(generation, is_watched=bool(job.keep_alive_seconds or job.genkey))
        if plan.may_not_fit:  # The engine's refusal should still find the status line unsent.
            job.mailbox.delay_keep_alives(_REFUSAL_SECONDS)
        yield plan

    def can_go_on(self, backend: Backend) -> bool:
        reply, attempts = self._job.reply, self._job.attempts
        if not (reply and reply.first_token) or self._resumed_on(backend, reply):
            return True
        # After a failure it may start over again, since it would otherwise be lost.
        is_second_pause = reply.has_lost_work and attempts[-1].result == Preempted()
        return reply.can_start_over and not is_second_pause

    def _resumed_on(self, backend: Backend, reply: Reply) -> Generation | None:
        parts, refusals = reply.written(), self._refusals_of(backend)
        if parts and any(
            refusal.refuses_to_continue and not refusal.workaround for refusal in refusals
        ):
            return None
        return backend.engine.resume(reply.generation, parts) if backend.engine else None

    def _refusals_of(self, backend: Backend) -> list[Rejected]:
        results = (attempt.result for attempt in self._job.attempts if attempt.backend is backend)
        return [result for result in results if isinstance(result, Rejected)]

    def new_attempt(self, backend: Backend, model: Model, plan: Plan, limit: int | None) -> Attempt:
        job, reply = self._job, self._job.reply
        assert reply, "it was made with the plan"
        reply.generation = _generation(plan)
        mailbox = job.mailbox if job.keep_alive_seconds else None
        resumed = self._resumed_on(backend, reply)
        attempt = GenerationAttempt(backend, model, plan.prompt_tokens, reply, mailbox, resumed)
        request = attempt.request
        request.max_tokens = min(request.max_tokens, limit or request.max_tokens)
        tried = [refusal.workaround for refusal in self._refusals_of(backend) if refusal.workaround]
        request.workarounds = attempt.engine.workarounds_in_force(request).union(tried)
        return attempt

    def cost_so_far(self, plan: Plan) -> int:
        tokens = self._job.reply_tokens
        return tokens and cost_of(plan.prompt_tokens, tokens)

    def result(self, error: ServerError | None) -> Finished:
        reply = self._job.reply or Reply(Generation())
        result = reply.finish(failed=error is not None)
        if error and not isinstance(error, Cancelled):  # The calls that were held are lost.
            result.usage.output = max(result.usage.output - reply.held_tokens, 0)
        return result

    def describe(self, ticket: Ticket, plan: Plan, model: Model) -> None:
        generation = _generation(plan)
        left = max(generation.max_tokens - self._job.reply_tokens, 1)
        ticket.reply = min(left, DEFAULT_REPLY_TOKENS) * generation.choices
        has_paid_for_prompt = ticket.paused and self._job.reply_tokens
        ticket.cost = cost_of(0 if has_paid_for_prompt else ticket.prompt, ticket.reply)
        # After a pause these would not give the reply that they would have given without one.
        is_exact = "seed" in generation.samplers or generation.uses_beams
        ticket.pause_cost = "refused" if is_exact else "nothing"
        if len(model.backends) > 1 or ticket.prompt >= _NOTABLE_TOKENS:
            hashes = PromptHashes(ticket.client, generation)
            ticket.prefix_hashes, ticket.suffix_hashes = hashes.prefixes(), hashes.suffixes()
            ticket.prefix_profile = hashes.profile()
            ticket.session_hash = hashes.session(self._job.session_id)
            ticket.opening, share = hashes.opening()
            ticket.opening_tokens = int(share * ticket.prompt)


class BatchRunner(TaskRunner):
    """A batch goes through the queue in slices, so that it holds no backend for long."""

    def __init__(self, context: WorkerContext, job: Job) -> None:
        super().__init__(context, job)
        job.outputs = self._outputs = Outputs()

    def plans(self, model: Model) -> Iterator[Plan]:
        job, context = self._job, self._context
        assert isinstance(job.task, Batch), "this runner is for batches"
        with job.scope:
            settings = context.config.settings
            batch = context.preparer.limit_inputs(job.task, job.caller, model, settings)
        total = sum(sizes(batch))
        for piece in slices(replace(batch, model=model.pool)):
            each = sizes(piece)
            requirements = Requirements(min(max(each), model.context_size or 0))
            yield Plan(piece, sum(each), requirements, total)

    def can_go_on(self, backend: Backend) -> bool:
        """Each kind of engine has its own scale for the scores of a rerank."""
        if not (self._outputs.rows and isinstance(self._job.task, Rerank)):
            return True
        first = next(attempt for attempt in self._job.attempts if attempt.result == Completed())
        return type(backend.engine) is type(first.engine)

    def new_attempt(self, backend: Backend, model: Model, plan: Plan, limit: int | None) -> Attempt:
        assert isinstance(plan.task, Batch), "this runner is for batches"
        return BatchAttempt(backend, model, plan.task, self._outputs)

    def cost_so_far(self, plan: Plan) -> int:
        return self._outputs.tokens

    def result(self, error: ServerError | None) -> Finished:
        tokens, attempts = self._outputs.tokens, self._job.attempts
        if attempts and attempts[-1].result is None:  # It was cancelled while the engine worked.
            tokens += attempts[-1].prompt_tokens
        return Finished([], Usage(tokens, 0), self._outputs.rows)


def _generation(plan: Plan) -> Generation:
    assert isinstance(plan.task, Generation), "this runner is for generations"
    return plan.task
