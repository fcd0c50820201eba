"""Where one request may run. That narrows as backends fail it or turn it down."""

import logging
import time
from dataclasses import replace

from llm_server.cluster.backend import Backend, NoAnswer
from llm_server.cluster.model import Model
from llm_server.cluster.offers import Needs
from llm_server.errors import (
    BackendError,
    ContextTooLong,
    GenerationFailed,
    InvalidRequest,
    ServerError,
)
from llm_server.features import Unsupported
from llm_server.generation import Generation
from llm_server.queue.backends import Finding
from llm_server.queue.ticket import Capacity
from llm_server.wire.failures import NoChatTemplate, Overfull, Unreachable
from llm_server.workers.job import Job
from llm_server.workers.overflow import tokens_wanted
from llm_server.workers.preparation import Plan
from llm_server.workers.workshop import Workshop

log = logging.getLogger(__name__)

_OUTAGE_PROBES = 3  # for this many of `probe_interval`, and a second, requests keep their place
_MOST_BREAKS = 3  # a request may be what crashes engines, and must not get to try them all


class Route:
    def __init__(self, shop: Workshop, job: Job, model: Model, plan: Plan) -> None:
        self.plan = plan
        self.paused_on: Backend | None = None
        self._shop = shop
        self.waiting_since = time.monotonic()
        self._job = job
        self._reply = job.reply
        self._model = model
        self._failures: list[tuple[Backend, BackendError]] = []
        self._ruled_out: set[Backend] = set()
        self._overfills = 0

    @property
    def model(self) -> Model:
        """As it is now."""
        model = self._shop.cluster.models.get(self._model.name)
        return self._job.policy.view(model) if model else replace(self._model, backends=())

    @property
    def made(self) -> int:
        """The tokens of its reply so far."""
        return self._reply.tokens if self._reply else 0

    @property
    def size(self) -> int:
        """The tokens to set aside where replies share a context. After running out, the most."""
        task, usual = self.plan.task, self._needs().context
        if not isinstance(task, Generation):
            return usual
        return (self.plan.prompt_tokens + task.max_tokens if self._overfills else usual) * task.n

    @property
    def _has_begun(self) -> bool:
        return bool(self._reply and self._reply.first_token)

    @property
    def _is_resumable(self) -> bool:
        return not (self._reply and self._has_begun) or self._reply.can_continue

    def keep_to_the_kind_of(self, backend: Backend) -> None:
        kind = type(backend.engine)
        self._ruled_out |= {it for it in self.model.backends if type(it.engine) is not kind}

    def candidates(self) -> Capacity:
        """Failing ones too: the queue knows which, and uses them only as it must."""
        suited = self._suited()
        usable = [it for it in suited if it.is_working]
        if any(it.trust == "paid" for it in usable):
            usable = self._with_overflow_if_due(usable)
        if not usable and self._has_begun:  # draining lets a reply that we paused finish
            usable = [it for it in suited if it is self.paused_on and not it.problem]
        return [(backend.id, backend.slots) for backend in usable]

    def _with_overflow_if_due(self, usable: list[Backend]) -> list[Backend]:
        regular = [it for it in usable if it.trust != "paid"]
        waited, least = (
            time.monotonic() - self.waiting_since,
            tokens_wanted(self._job, self.plan).start,
        )
        return regular + [
            it
            for it in usable
            if (after := it.settings.overflow_after) is not None
            and (waited >= after or not regular)
            and it.budget_left >= least
        ]

    def overflow_times(self) -> set[float]:
        """The seconds of waiting after which it has more candidates."""
        return {after for it in self.model.backends if (after := it.settings.overflow_after)}

    def rule_out(self, backend: Backend) -> None:
        self._ruled_out.add(backend)

    def awaits_a_return(self) -> bool:
        """Whether a backend that could serve it has gone down only a moment ago."""
        since = time.monotonic() - 1 - _OUTAGE_PROBES * self._shop.config.settings.probe_interval
        return any(it.lost_at > since and it.problem and not it.drained for it in self._suited())

    def dead_end(self) -> ServerError:
        if not self._failures:
            self.model.check(self.plan.needs.features)  # a backend may have turned out to lack one
            return self.model.unavailable(self._needs())
        what = "The reply was cut off" if self._has_begun else "The generation failed"
        waits = [failure.retry_after for _, failure in self._failures if failure.retry_after]
        message = f"{what}: the backend {self._failures[-1][1]}."
        return GenerationFailed(message, retry_after=min(waits, default=1))

    def can_move(self, backend: Backend, refused: InvalidRequest) -> bool:
        """Whether another backend has what this one has turned out to lack."""
        model, others = self.model, set(self._suited()) - {backend}
        if isinstance(refused, Unsupported):
            backend.note_lack(refused.features)
            better = others
        elif isinstance(refused, ContextTooLong):
            size = model.offer_of(backend).context or 0
            better = {it for it in others if (model.offer_of(it).context or 0) > size}
        else:
            better = set()
        if backend.trust == "lent" and not isinstance(refused, NoChatTemplate):
            better |= {it for it in others if it.trust == "own"}  # its word is not final
        # Or anyone could reach the overflow at once, by asking for more than ours can do.
        may_pay = backend.trust == "paid"
        if not any(it.is_working and (may_pay or it.trust != "paid") for it in better):
            return False
        self._ruled_out |= {backend} | (others - better)
        return True

    def fail_over(self, backend: Backend, failure: BackendError, has_queued: bool) -> None:
        """Returns if the request is to be tried again."""
        shop = self._shop
        if isinstance(failure, Overfull) and self._make_room(backend):
            return
        backend.note_failure(failure)
        finding: Finding = "hung" if isinstance(failure, NoAnswer) else "failed"
        # With no other backend to fail on, a request cannot be shown to be the cause.
        is_unproven = _may_be_the_requests(failure) and self._is_sole_choice()
        witness = self._job.caller.client if is_unproven and not failure.retry_after else ""
        shop.dispatcher.judge(backend.id, finding, failure.retry_after or 0, witness)
        shop.cluster.update()
        # One that waited its turn, and never reached the engine, may wait for its return too.
        may_return = has_queued and isinstance(failure, Unreachable) and not self._failures
        if not may_return:
            self._ruled_out.add(backend)
        self._failures.append((backend, failure))
        breaks = sum(not (it.status or isinstance(it, Unreachable)) for _, it in self._failures)
        if (
            breaks >= _MOST_BREAKS
            or not self._is_resumable
            or not (may_return or self.candidates())
        ):
            self._blame_the_request()
            raise self.dead_end()
        shop.metrics.count_failover(self._model.name)

    def _make_room(self, backend: Backend) -> bool:
        """The engine is sound, but must be given less at once. Returns whether to try again."""
        context = self.model.offer_of(backend).context
        self._overfills += 1
        if not context:
            return False
        log.info("The slots of %s share a context of %d tokens.", backend.label, context)
        self._shop.dispatcher.note_overfull(backend.id, self._model.name, context)
        return self._is_resumable and self._overfills <= _MOST_BREAKS

    def _blame_the_request(self) -> None:
        """If it failed wherever it went, it was probably the cause."""
        suspects = [backend for backend, it in self._failures if _may_be_the_requests(it)]
        if len(suspects) > 1:
            log.warning(
                "A request failed on %d backends, and is taken to be the cause.", len(suspects)
            )
            for backend in suspects:
                backend.resting = False
                self._shop.dispatcher.judge(backend.id, "blameless")

    def _is_sole_choice(self) -> bool:
        model = self.model
        return len(model.suited(self._needs())) == 1 < len(model.backends)

    def _needs(self) -> Needs:
        needs, tokens = self.plan.needs, self.made
        grown = self.plan.prompt_tokens + tokens + 1
        return (
            needs._replace(context=max(needs.context, grown)) if tokens and needs.context else needs
        )

    def _suited(self) -> list[Backend]:
        reply = self._reply
        suited = [it for it in self.model.suited(self._needs()) if it not in self._ruled_out]
        if not (reply and reply.first_token):
            return suited
        return [it for it in suited if it.engine and it.engine.can_continue(reply.generation)]


def _may_be_the_requests(failure: BackendError) -> bool:
    return (failure.status or 500) >= 500 and not isinstance(failure, NoAnswer | Unreachable)
