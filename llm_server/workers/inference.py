"""The one path of every task: prepare, wait for a slot, run, fail over, finish."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from llm_server.cluster.backend import Backend
from llm_server.cluster.model import Model
from llm_server.cluster.offers import Offer
from llm_server.errors import Aborted, Cancelled, ServerError
from llm_server.events import Failed, Finished, Usage
from llm_server.generation import Generation
from llm_server.queue.ticket import Leg, Release, cost_of
from llm_server.tasks import Batch, Outputs, Rerank
from llm_server.text.batches import sizes, slices
from llm_server.text.reply import Reply
from llm_server.text.sizes import footprint
from llm_server.workers.attempt import Attempt
from llm_server.workers.job import Job, as_server_error
from llm_server.workers.preparation import plan_of_slice
from llm_server.workers.queueing import Queueing
from llm_server.workers.reading import Reading
from llm_server.workers.route import Route
from llm_server.workers.workshop import Workshop
from llm_server.workers.writing import Writing

_DOUBT_SECONDS = 30


class InferenceWorker:
    def __init__(self, shop: Workshop, job: Job, model: Model) -> None:
        self._shop = shop
        self._job = job
        self._model = model
        self._queueing = Queueing(shop, job)
        self._release: Release | None = None  # once its row is made

    def run(self) -> None:
        """Ends, whatever happens, with the ticket released, one row logged and a last event."""
        job = self._job
        error = None
        try:
            if isinstance(job.task, Generation):
                self._generate()
            else:
                self._work_through(job.task)
        except Exception as problem:
            error = as_server_error(problem, job)
        job.is_ending = True
        try:
            self._finish(error)
        except Exception as problem:
            self._give_up(as_server_error(problem, job))

    def _generate(self) -> None:
        job, shop = self._job, self._shop
        with job.waits:
            job.holding.breathe()
            plan = shop.preparer.plan(job, self._model, shop.config.settings)
        assert isinstance(plan.task, Generation), "as it was asked"
        if not shop.config.settings.share_prompt_cache:
            plan.task.cache_salt = shop.prompt_cache.salt_of(job.caller)
        if job.holding.is_large:
            job.holding.breathe()
            _keep_only(plan.task, job)
        job.reply = reply = Reply(plan.task)
        if plan.may_not_fit:  # an engine's refusal should still find the status line unsent
            job.mailbox.put_off_keep_alives(_DOUBT_SECONDS)
        mailbox = job.mailbox if job.heartbeat else None
        self._carry_out(
            Route(shop, job, self._model, plan),
            lambda backend, offer: Writing(
                backend, offer, plan.prompt_tokens, reply, mailbox, bool(job.genkey)
            ),
        )

    def _work_through(self, batch: Batch) -> None:
        """It makes way after each slice, so that a large batch holds no backend for long."""
        job, shop = self._job, self._shop
        with job.waits:
            batch = shop.preparer.limit_inputs(batch, job.caller, self._model, shop.config.settings)
        job.outputs = outputs = Outputs()
        total = sum(sizes(batch))
        for piece in slices(replace(batch, model=self._model.name)):
            plan = plan_of_slice(piece, self._model, total)
            route = Route(self._shop, job, self._model, plan)
            if outputs.rows:
                self._queueing.make_way(outputs.tokens)
                if isinstance(batch, Rerank):  # each kind of engine has its own scale of scores
                    route.keep_to_the_kind_of(job.attempts[-1].backend)
            self._carry_out(route, partial(Reading, batch=piece, outputs=outputs))

    def _carry_out(self, route: Route, attempt_on: Callable[[Backend, Offer], Attempt]) -> None:
        job, shop = self._job, self._shop
        while True:
            claim = self._queueing.wait_for_slot(route)
            backend = shop.cluster.backends[claim.ticket.backend]
            with self._descriptor(), shop.overflow.budget_for(job, backend, route.plan) as grant:
                if grant is None:
                    route.rule_out(backend)
                    continue
                claim.attempt = attempt = attempt_on(backend, route.model.offer_of(backend))
                attempt.most_tokens = grant.reply_tokens
                job.attempts.append(attempt)
                attempt.run(shop.config.settings, job.waits, route.can_move)
            if attempt.is_whole:
                return
            if attempt.is_paused:
                made = route.made
                self._queueing.make_way(made and cost_of(route.plan.prompt_tokens, made))
                route.paused_on = backend
                shop.metrics.count_pause(job.model)
            elif attempt.failure:
                route.fail_over(backend, attempt.failure, self._queueing.has_queued)

    @contextmanager
    def _descriptor(self) -> Iterator[None]:
        """Near the file limit, a request that has a slot may still have to wait for one."""
        descriptors = self._shop.descriptors
        if not descriptors.acquire(blocking=False):
            with self._job.waits:
                descriptors.acquire()
        try:
            self._job.holding.breathe()
            yield
        finally:
            descriptors.release()

    def _finish(self, error: ServerError | None) -> None:
        job, shop = self._job, self._shop
        failure = None if isinstance(error, Aborted) else error
        job.holding.breathe()
        result = _result(job, failed=failure is not None)
        usage = result.usage
        counts = _counts(job, error, usage)
        release = Release()
        if counts:
            leg = _leg(job, usage)
            release = Release(cost_of(usage.input, usage.output), usage.input + usage.output, leg)
            seconds = sum(attempt.seconds for attempt in job.attempts)
            shop.dispatcher.note_pace(job.model, seconds, usage.output)
        if job.caller.account:
            shop.quotas.charge(job.id, job.caller.account, release.tokens)
        self._release = release
        shop.recorder.record(job, error, result if counts else None)
        # Before the last event, so that the client's next request finds its place free.
        self._queueing.release(release)
        self._hide_others_cache(usage)
        last_pieces = job.reply.news if job.reply and job.heartbeat else ()
        job.mailbox.close(*last_pieces, Failed(failure) if failure else result)

    def _hide_others_cache(self, usage: Usage) -> None:
        if (reply := self._job.reply) and reply.generation.cache_salt:
            repeated = self._shop.prompt_cache.repeated_tokens(
                reply.generation, reply.prompt_tokens
            )
            usage.cached = min(usage.cached, repeated)
            if "prompt_tokens_details" in usage.details:
                usage.details["prompt_tokens_details"] = {"cached_tokens": usage.cached}

    def _give_up(self, error: ServerError) -> None:
        """After a mistake of ours in finishing."""
        job, shop = self._job, self._shop
        if self._release is None:
            if job.caller.account:
                shop.quotas.charge(job.id, job.caller.account, None)
            shop.recorder.record(job, error)
        try:
            self._queueing.release(self._release or Release())
        finally:
            job.mailbox.close(Failed(error))


def _keep_only(sent: Generation, job: Job) -> None:
    """Let go of what was trimmed away. The log then has what the engine was given."""
    assert isinstance(job.task, Generation), "it was planned from this"
    memory = sent.memory[sent.pinned :]
    job.task = replace(job.task, prompt=sent.prompt, memory=memory, messages=sent.messages)
    job.holding.breathe()
    job.holding.settle(footprint(sent) + job.kept_bytes)


def _result(job: Job, failed: bool) -> Finished:
    if job.outputs is None:
        return (job.reply or Reply(Generation())).finish(failed=failed)
    tokens = job.outputs.tokens
    if job.attempts and job.waits.cancellation and _was_cut_off(last := job.attempts[-1]):
        tokens += last.prompt_tokens
    return Finished([], Usage(tokens, 0), job.outputs.rows)


def _was_cut_off(attempt: Attempt) -> bool:
    return not (attempt.is_whole or attempt.failure or attempt.is_paused or attempt.status == 400)


def _counts(job: Job, error: ServerError | None, usage: Usage) -> bool:
    """A request counts once an engine has worked on it, unless that came to nothing."""
    if not job.attempts:
        return False
    has_made = usage.output > 0 or bool(job.outputs and job.outputs.rows)
    return (
        not error or has_made or (isinstance(error, Cancelled) and _was_cut_off(job.attempts[-1]))
    )


def _leg(job: Job, usage: Usage) -> Leg | None:
    """What the last shows of its backend. One that the client left in mid-reply shows that too."""
    attempt = job.attempts[-1]
    if attempt.failure or attempt.is_paused or not (attempt.first_token or attempt.is_whole):
        return None
    first_token = attempt.first_token - attempt.began if attempt.first_token else attempt.seconds
    if job.outputs:
        return Leg(first_token, attempt.seconds, 0, attempt.prompt_tokens, 0)
    tokens = attempt.tokens
    cached = usage.cached if "prompt_tokens_details" in usage.details else -1
    seconds = max(attempt.seconds - attempt.lateness, first_token)
    return Leg(first_token, seconds, tokens, usage.input + usage.output - tokens, cached)
