"""Which backends one request may use. They get fewer as backends fail it or refuse it."""

import logging
import time
from collections.abc import Iterable
from dataclasses import replace

from llm_server.cluster.backend import Backend
from llm_server.cluster.capabilities import Requirements
from llm_server.cluster.model import Model
from llm_server.errors import BackendError, ServerError
from llm_server.features import Unsupported
from llm_server.queue.ticket import Capacity
from llm_server.wire.failures import ConnectError, ReadTimeout, SharedContextFull
from llm_server.workers.attempt import BackendFailed, Preempted, Rejected, Setback
from llm_server.workers.context import WorkerContext
from llm_server.workers.job import Job
from llm_server.workers.overflow import tokens_wanted
from llm_server.workers.preparation import Plan
from llm_server.workers.retry_policy import Candidate, History, generation_failed
from llm_server.workers.runners import TaskRunner

log = logging.getLogger(__name__)

_OUTAGE_PROBES = 3  # Requests keep their place for this many of `probe_interval`, and a second.


class BackendSelector:
    def __init__(
        self, context: WorkerContext, job: Job, runner: TaskRunner, model: Model, plan: Plan
    ) -> None:
        self.plan = plan
        self.waiting_since = time.monotonic()
        self._context = context
        self._job = job
        self._runner = runner
        self._model = model
        self._failures: list[tuple[Backend, BackendError]] = []
        self._excluded: set[str] = set()
        self._paused_on: Backend | None = None

    @property
    def model(self) -> Model:
        model = self._context.cluster.models.get(self._model.name)
        return self._job.policy.view(model) if model else replace(self._model, backends=())

    @property
    def context_tokens(self) -> int:
        """The tokens to set aside where replies share a context. After an overflow, that is the
        most."""
        if any(isinstance(error, SharedContextFull) for _, error in self._failures):
            return self.plan.max_charge
        return self._requirements().context * self.plan.choices

    def candidates(self) -> Capacity:
        """Failing backends are included. The queue knows them, and uses them as a last resort."""
        suited = self._suited()
        usable = [backend for backend in suited if backend.is_working]
        if any(backend.trust == "paid" for backend in usable):
            usable = self._with_overflow_if_due(usable)
        if not usable and self._job.reply_tokens:  # Draining lets a reply that we paused finish.
            usable = [
                backend for backend in suited if backend is self._paused_on and not backend.problem
            ]
        return [(backend.id, backend.slots) for backend in usable]

    def _with_overflow_if_due(self, usable: list[Backend]) -> list[Backend]:
        regular = [backend for backend in usable if backend.trust != "paid"]
        waited = time.monotonic() - self.waiting_since
        least = tokens_wanted(self._job, self.plan).start
        return regular + [
            backend
            for backend in usable
            if (after := backend.settings.overflow_after) is not None
            and (waited >= after or not regular)
            and backend.budget_left >= least
        ]

    def has_other_than(self, backend: Backend) -> bool:
        return any(other.is_working and other is not backend for other in self._suited())

    def keep_to_free_gpus(self) -> bool:
        """Tells whether a caller who is out of quota has a GPU of their own, and keeps them to
        it."""
        job = self._job
        if job.is_out_of_quota or not any(
            it.is_working and job.caller.is_free_on(it) for it in self._suited()
        ):
            return False
        job.is_out_of_quota = True
        return True

    def overflow_times(self) -> set[float]:
        """Returns the seconds of waiting after which a paid API becomes a candidate."""
        backends = self._model.backends
        return {after for backend in backends if (after := backend.settings.overflow_after)}

    def exclude(self, backend_ids: Iterable[str]) -> None:
        self._excluded.update(backend_ids)

    def expects_recovery(self) -> bool:
        """Tells whether a backend that could serve the request went down only a moment ago."""
        since = time.monotonic() - 1 - _OUTAGE_PROBES * self._context.config.settings.probe_interval
        down = (backend for backend in self._suited() if backend.problem and not backend.drained)
        return any(backend.lost_at > since for backend in down)

    def no_backend_error(self) -> ServerError:
        if self._failures:
            errors = [error for _, error in self._failures]
            return generation_failed(errors, bool(self._job.reply_tokens))
        self.model.check(self.plan.requirements.features)  # A backend may have lost a feature.
        return self.model.unavailable(self._requirements())

    def history(self, backend: Backend, has_waited: bool) -> History:
        model = self.model

        def candidate(backend: Backend) -> Candidate:
            context = model.capabilities_of(backend).context or 0
            return Candidate(backend.id, backend.trust, context, backend.is_working)

        return History(
            self.plan.task,
            candidate(backend),
            others=[candidate(other) for other in self._suited() if other is not backend],
            can_stay=self._runner.can_go_on(backend),
            failures=[error for _, error in self._failures],
            has_output=bool(self._job.reply and self._job.reply.first_token),
            has_waited=has_waited,
        )

    def learn_from(self, backend: Backend, result: Setback) -> None:
        match result:
            case Preempted():
                self._paused_on = backend
            case Rejected(Unsupported() as reason):
                backend.note_unsupported(reason.features)
            case Rejected(workaround=None, refuses_to_continue=True):
                backend.has_refused_to_continue = True
            case BackendFailed(error):
                self._failures.append((backend, error))
                self._report_failure(backend, error)

    def _report_failure(self, backend: Backend, error: BackendError) -> None:
        model, dispatcher = self.model, self._context.dispatcher
        size = model.capabilities_of(backend).context
        if isinstance(error, SharedContextFull) and size:
            log.info("The slots of %s share a context of %d tokens.", backend.label, size)
            dispatcher.call_if_connected(
                dispatcher.queue.report_shared_context, backend.id, model.pool, size
            )
            return
        backend.note_failure(error)
        # With no other backend to fail on, a request cannot be shown to be the cause.
        is_sole_choice = len(model.suited(self._requirements())) == 1 < len(model.backends)
        may_be_clients_fault = (
            is_sole_choice and _may_be_requests_fault(error) and not error.retry_after
        )
        dispatcher.call_if_connected(
            dispatcher.queue.report_health,
            backend.id,
            "hung" if isinstance(error, ReadTimeout) else "failed",
            error.retry_after or 0,
            suspect=self._job.caller.client if may_be_clients_fault else "",
        )
        self._context.cluster.update()

    def blame_request(self) -> None:
        """Takes back the reports of a request that failed everywhere: it was the likely cause."""
        backends = {backend for backend, error in self._failures if _may_be_requests_fault(error)}
        if len(backends) > 1:
            count, dispatcher = len(backends), self._context.dispatcher
            log.warning("A request failed on %d backends, and is taken to be the cause.", count)
            for backend in backends:
                backend.is_circuit_open = False
                dispatcher.call_if_connected(
                    dispatcher.queue.report_health, backend.id, "blameless"
                )

    def _requirements(self) -> Requirements:
        planned, tokens = self.plan.requirements, self._job.reply_tokens
        if not (tokens and planned.context):
            return planned
        return planned._replace(context=max(planned.context, self.plan.prompt_tokens + tokens + 1))

    def _suited(self) -> list[Backend]:
        return [
            backend
            for backend in self.model.suited(self._requirements())
            if backend.id not in self._excluded and self._runner.can_go_on(backend)
        ]


def _may_be_requests_fault(error: BackendError) -> bool:
    return (error.status or 500) >= 500 and not isinstance(error, ReadTimeout | ConnectError)
