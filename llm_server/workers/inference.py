"""The one path of every task: prepare, wait for a slot, run, retry, finish."""

from functools import partial

from llm_server.accounts.prompt_cache import MIN_TOKENS, WAIVED_SHARE, Repeated
from llm_server.cluster.model import Model
from llm_server.errors import Aborted, Cancelled, GenerationFailed, ServerError
from llm_server.events import Failed, Usage
from llm_server.queue.ticket import Release, cost_of
from llm_server.workers import retry_policy
from llm_server.workers.attempt import AttemptResult, BackendFailed, Completed
from llm_server.workers.billing import bill_of
from llm_server.workers.context import WorkerContext
from llm_server.workers.dispatcher import Claim
from llm_server.workers.job import Job, JobState, as_server_error
from llm_server.workers.preparation import Plan
from llm_server.workers.prompt_slices import PromptSlices
from llm_server.workers.queueing import Queueing
from llm_server.workers.retry_policy import Finish, GiveUp, MakeWay, Move, RetryHere
from llm_server.workers.runners import TaskRunner
from llm_server.workers.screening import Screen
from llm_server.workers.selector import BackendSelector


class InferenceWorker:
    def __init__(self, context: WorkerContext, job: Job, model: Model) -> None:
        self._context = context
        self._job = job
        self._model = model
        self._runner = TaskRunner.of(context, job)
        self._queueing = Queueing(context, job, self._runner)
        self._release: Release | None = None  # It is set once the row is made.

    def run(self) -> None:
        """Whatever happens, this releases the ticket, logs one row and sends one last event."""
        job, error = self._job, None
        try:
            job.enter(JobState.PREPARING)
            for plan in self._runner.plans(self._model):
                if job.attempts:
                    self._queueing.make_way(self._runner.cost_so_far(plan))
                self._carry_out(plan)
        except Exception as problem:
            error = as_server_error(problem, job)
        try:
            job.enter(JobState.FINISHED)
            self._finish(error)
        except Exception as problem:
            self._finish_after_bug(as_server_error(problem, job))

    def _carry_out(self, plan: Plan) -> None:
        """Makes attempts until one completes, or the retry policy ends them."""
        selector = BackendSelector(self._context, self._job, self._runner, self._model, plan)
        claim = self._queueing.wait_for_slot(selector)
        while True:
            if (result := self._attempt(claim, selector)) is None:  # Its paid budget is spent.
                selector.exclude({claim.ticket.backend})
                claim = self._queueing.wait_for_slot(selector)
                continue
            if isinstance(result, Completed):
                return
            backend = self._job.attempts[-1].backend
            selector.learn_from(backend, result)
            history = selector.history(backend, self._queueing.has_waited)
            match retry_policy.decide(history, result):
                case Finish():
                    return
                case RetryHere(task):
                    plan.task = task
                    continue
                case Move(excluded):
                    selector.exclude(excluded)
                    if isinstance(result, BackendFailed):
                        self._context.metrics.count_failover(self._job.model)
                case MakeWay():
                    self._queueing.make_way(self._runner.cost_so_far(plan))
                    self._context.metrics.count_pause(self._job.model)
                case GiveUp(error):
                    selector.blame_request()
                    raise error
            claim = self._queueing.wait_for_slot(selector)

    def _attempt(self, claim: Claim, selector: BackendSelector) -> AttemptResult | None:
        job, context, backend, plan = self._job, self._context, claim.backend, selector.plan
        assert backend, "the claim has its slot"
        # Near the file limit, a request that has a slot may still have to wait for a descriptor.
        if not context.descriptors.acquire(blocking=False):
            with job.scope:
                context.descriptors.acquire()
        try:
            job.enter(JobState.RUNNING)
            with context.overflow.budget_for(job, backend, plan) as grant:
                if grant is None:
                    return None
                limit = grant.reply_tokens
                attempt = self._runner.new_attempt(backend, selector.model, plan, limit)
                if claim.slices:
                    on_slice = partial(context.dispatcher.end_slice, claim.ticket.id)
                    on_end = partial(context.dispatcher.end_reading, claim.ticket.id)
                    attempt.slices = PromptSlices(on_slice, on_end, *claim.slices)
                    claim.slices = ()
                if backend.trust == "lent" and not job.caller.lends(backend):
                    attempt.screen = Screen(partial(selector.has_other_than, backend))
                claim.attempt = attempt
                job.attempts.append(attempt)
                return attempt.run(context.config.settings, job.scope)
        finally:
            context.descriptors.release()
            if claim.attempt and claim.attempt.is_suspect:
                dispatcher = context.dispatcher
                dispatcher.call_if_connected(dispatcher.queue.report_health, backend.id, "suspect")

    def _finish(self, error: ServerError | None) -> None:
        job, context = self._job, self._context
        failure = None if isinstance(error, Aborted) else error
        result = self._runner.result(failure)
        usage, release, bill = result.usage, Release(), None
        if _is_charged(job, error):
            stats = job.attempts[-1].stats(result)
            bill = bill_of(job, usage, self._settle_repeated(usage))
            tokens = None if bill.is_free else bill.tokens
            release = Release(cost_of(usage.input, usage.output), tokens, stats)
            seconds = sum(attempt.seconds for attempt in job.attempts)
            context.dispatcher.note_throughput(self._model.pool, seconds, usage.output)
        if job.caller.account:
            context.quotas.charge(job.id, job.caller.accounts, release.tokens)
        self._release = release
        context.recorder.record(job, error, result, bill)
        # This comes before the last event, so that the client's next request finds its place free.
        self._queueing.release(release)
        last_pieces = job.reply.new_pieces if job.reply and job.keep_alive_seconds else ()
        job.mailbox.close(*last_pieces, Failed(failure) if failure else result)

    def _settle_repeated(self, usage: Usage) -> int:
        """Returns the prompt tokens to waive, and hides what only others' prompts, or this one's
        slices, had cached."""
        if not (reply := self._job.reply):
            return 0
        cache, prompt, repeated = self._context.prompt_cache, self._job.fingerprint, Repeated()
        if usage.input > MIN_TOKENS:
            if not (prompt and prompt.messages is reply.generation.messages):
                prompt = cache.fingerprint(self._job.caller, reply.generation)
            repeated = cache.repeated(prompt, usage.input, is_counted=bool(reply.prompt_tokens))
        is_private = reply.generation.cache_salt or self._job.attempts[-1].slices
        if is_private and "prompt_tokens_details" in usage.details:
            usage.cached = min(usage.cached, repeated.surely)
            usage.details["prompt_tokens_details"] = {"cached_tokens": usage.cached}
        return int(WAIVED_SHARE * repeated.likely)

    def _finish_after_bug(self, error: ServerError) -> None:
        job, context = self._job, self._context
        if self._release is None:
            if job.caller.account:
                context.quotas.charge(job.id, job.caller.accounts, None)
            context.recorder.record(job, error)
        try:
            self._queueing.release(self._release or Release())
        finally:
            job.mailbox.close(Failed(error))


def _is_charged(job: Job, error: ServerError | None) -> bool:
    """A request is charged once an engine has worked on it, unless that came to nothing."""
    if not job.attempts:
        return False
    reply = job.reply
    if reply and isinstance(error, GenerationFailed) and not (reply.is_watched and reply.written()):
        return reply.generation.uses_beams and reply.tokens > 0  # Its client got nothing.
    was_left_running = isinstance(error, Cancelled) and job.attempts[-1].result is None
    return not error or was_left_running or job.usage_so_far() is not None
