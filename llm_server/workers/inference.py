"""The one path of every generation: prepare, wait for a slot, run, fail over, finish."""

from llm_server.cluster.model import Model
from llm_server.errors import Aborted, Cancelled, ServerError
from llm_server.events import Failed, Usage
from llm_server.queue.ticket import Leg, Release, cost_of
from llm_server.text.reply import Reply
from llm_server.workers.attempt import Attempt
from llm_server.workers.job import Job, as_server_error
from llm_server.workers.preparation import Plan
from llm_server.workers.queueing import Queueing
from llm_server.workers.route import Route
from llm_server.workers.workshop import Workshop


class InferenceWorker:
    def __init__(self, shop: Workshop, job: Job, model: Model) -> None:
        self._shop = shop
        self._job = job
        self._model = model
        self._queueing = Queueing(shop, job)

    def run(self) -> None:
        """Ends, whatever happens, with the ticket released, one row logged and a last event."""
        job = self._job
        error = None
        try:
            with job.waits:
                plan = self._shop.preparer.plan(job, self._model, self._shop.config.settings)
            job.reply = Reply(plan.generation)
            self._generate(plan, job.reply)
        except Exception as problem:
            error = as_server_error(problem, job)
        self._finish(error)

    def _generate(self, plan: Plan, reply: Reply) -> None:
        job, shop = self._job, self._shop
        route = Route(shop, self._model, plan, reply, job.caller.client)
        while True:
            claim = self._queueing.wait_for_slot(plan, route)
            backend = shop.cluster.backends[claim.ticket.backend]
            attempt = Attempt(backend, route.model.offer_of(backend), reply, plan.prompt_tokens)
            job.attempts.append(attempt)
            claim.attempt = attempt
            mailbox = job.mailbox if job.heartbeat else None
            attempt.run(shop.config.settings, job.waits, mailbox, route.can_move)
            if attempt.is_whole:
                return
            if attempt.is_paused:
                route.paused_on = backend
                shop.metrics.count_pause(job.model)
            elif attempt.failure:
                route.fail_over(backend, attempt.failure, self._queueing.has_queued)

    def _finish(self, error: ServerError | None) -> None:
        job, shop = self._job, self._shop
        reply = job.reply or Reply(job.generation)
        failure = None if isinstance(error, Aborted) else error
        result = reply.finish(failed=failure is not None)
        usage = result.usage
        counts = _counts(job, error, usage)
        release = Release()
        if counts:
            leg = _leg(job.attempts[-1], usage)
            release = Release(cost_of(usage.input, usage.output), usage.input + usage.output, leg)
            seconds = sum(attempt.seconds for attempt in job.attempts)
            shop.dispatcher.note_pace(job.model, seconds, usage.output)
        if job.caller.key:
            shop.quotas.charge(job.id, job.caller.key.id, release.tokens)
        shop.recorder.record(job, error, result if counts else None)
        # Before the last event, so that the client's next request finds its place free.
        self._queueing.release(release)
        last_pieces = reply.news if job.heartbeat else ()
        job.mailbox.close(*last_pieces, Failed(failure) if failure else result)


def _counts(job: Job, error: ServerError | None, usage: Usage) -> bool:
    """A request counts once an engine has worked on it, unless that came to nothing."""
    if not job.attempts:
        return False
    was_running = not (job.attempts[-1].failure or job.attempts[-1].is_paused)
    return not error or usage.output > 0 or (isinstance(error, Cancelled) and was_running)


def _leg(attempt: Attempt, usage: Usage) -> Leg | None:
    """What it shows of its backend. One that the client left in mid-reply shows that too."""
    if attempt.failure or attempt.is_paused or not (attempt.first_token or attempt.is_whole):
        return None
    first_token = attempt.first_token - attempt.began if attempt.first_token else attempt.seconds
    tokens = attempt.tokens
    cached = usage.cached if "prompt_tokens_details" in usage.details else -1
    return Leg(first_token, attempt.seconds, tokens, usage.input + usage.output - tokens, cached)
