"""Checks lent GPUs with prompts that we make up, and moves replies off those that crawl or pause.

The process that holds a GPU's tunnel checks it. A member's reply that looks wrong only asks for a
check, so no member can get a lender set aside.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import gevent

from llm_server.accounts.caller import Caller
from llm_server.cluster.backend import Backend
from llm_server.database import credits
from llm_server.database.connection import DatabaseError, DatabaseThread
from llm_server.database.usage import DAY
from llm_server.errors import BackendError, InvalidRequest, ServerError, blaming_the_engine
from llm_server.generation import Delta, Generation
from llm_server.generation_options import Options
from llm_server.lending.backend import LentBackend, Reputation
from llm_server.lending.comparison import (
    PROMPTS_PER_ROUND,
    Pair,
    Token,
    is_same_model,
    made_up_prompt,
    regret,
)
from llm_server.lending.registry import LenderRegistry
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.ticket import Limits, Release, Ticket
from llm_server.wire.failures import read_timeout
from llm_server.workers.context import WorkerContext
from llm_server.workers.dispatcher import Claim
from llm_server.workers.job import Job
from llm_server.workers.screening import Screen

log = logging.getLogger(__name__)

OTHER_MODEL = "its replies differ from those of the server's own copy of the model"

_CLIENT = "check"  # lua/lib/headroom.lua knows this name.
_REPLY_TOKENS = 8
_ALTERNATIVES = 5
_GREEDY = {"temperature": 0, "repetition_penalty": 1}
_SLOT_SECONDS = 10
_PROMPT_SECONDS = 120
# These are in units of `probe_interval`. The pause between checks doubles with each like result.
_MIN_PAUSE, _FIRST_PAUSE, _MAX_PAUSE_SET_ASIDE, _MAX_PAUSE = 5, 30, 150, 10_000
_CRAWLING_SECONDS = 0.5  # for each token, if that is also several times our other backends' time
_CRAWLING_FACTOR = 4


class _Failed(Exception):
    """The message says why the GPU is set aside."""


class LenderChecks:
    def __init__(
        self,
        context: WorkerContext,
        lenders: LenderRegistry,
        database: DatabaseThread,
        announce: Callable[[], object],
    ) -> None:
        self._context = context
        self._lenders = lenders
        self._database = database
        self._announce = announce
        self._tried_at: dict[str, float] = {}  # by tunnel, since its GPU was last away

    def watch(self) -> None:
        if self._lenders.backends:
            self._watch_replies()
        tunnels = self._lenders.relay.tunnels
        lent = (it for it in self._lenders.backends.values() if it.trust == "lent" and it.is_there)
        held = {it.entry.tunnel: it for it in lent if it.entry.tunnel in tunnels and not it.drained}
        self._tried_at = {tunnel: self._tried_at.get(tunnel, 0) for tunnel in held}
        for tunnel, backend in held.items():
            if self._is_due(backend, self._tried_at[tunnel]):
                self._tried_at[tunnel] = math.inf
                gevent.spawn(self._check, backend, tunnel)

    def _watch_replies(self) -> None:
        """A reply is only ever taken off a GPU if another could go on with it."""
        dispatcher, backends = self._context.dispatcher, self._context.cluster.backends
        for claim in list(dispatcher.claims.values()):
            if (attempt := claim.attempt) and isinstance(lent := attempt.backend, LentBackend):
                others = [backends[name] for name, _ in claim.candidates() if name != lent.id]
                if others and (lent.fault or lent.entry.loan.paused):
                    dispatcher.pause(claim.ticket.id, only_unstarted=False)
                elif (
                    others and attempt.screen and attempt.screen.is_crawling(_crawling_step(others))
                ):
                    claim.job.scope.deadline = 0

    def _is_due(self, backend: LentBackend, tried_at: float) -> bool:
        reputation, unit = backend.entry.reputation, self._context.config.settings.probe_interval
        if time.time() - tried_at < _MIN_PAUSE * unit:
            return False
        is_suspect = backend.stats.suspected_at > max(tried_at, reputation.checked_at)
        if is_suspect or (backend.is_failing and not backend.fault):
            return True
        count = reputation.failures - 1 if backend.fault else reputation.passes
        pause = min(
            _FIRST_PAUSE << min(count, 20), _MAX_PAUSE_SET_ASIDE if backend.fault else _MAX_PAUSE
        )
        is_time = not tried_at or time.time() - reputation.checked_at > pause * unit
        return is_time and (backend.has_reference or bool(backend.fault))

    def _check(self, backend: LentBackend, tunnel: str) -> None:
        """Where an engine or Redis fails, nothing is concluded, and the check is soon tried
        again."""
        try:
            with contextlib.suppress(BackendError, ServerError, QueueUnavailable):
                self._note(backend, self._new_reputation(backend))
        finally:
            self._tried_at[tunnel] = time.time()

    def _new_reputation(self, backend: LentBackend) -> Reputation:
        before, model = backend.entry.reputation, self._model_to_check(backend)
        reference = self._lenders.reference_for(model)
        try:
            if before.fault == OTHER_MODEL and before.model == model and not reference:
                raise _Failed(OTHER_MODEL)
            self._examine(backend, model, reference)
        except InvalidRequest:  # An engine may take no raw prompts, which proves nothing.
            return before.model_copy()
        except _Failed as fault:
            return Reputation(failures=before.failures + 1, fault=str(fault), model=model)
        return Reputation(passes=before.passes + bool(reference))

    def _model_to_check(self, backend: LentBackend) -> str:
        """Takes the model that failed, or else each in turn, but makes an engine swap none."""
        reputation = backend.entry.reputation
        if reputation.model in backend.models:
            return reputation.model
        comparable = list(filter(self._lenders.reference_for, backend.models)) or backend.models
        models = [name for name in comparable if name in (backend.loaded or ())] or comparable
        return models[reputation.passes % len(models)]

    def _examine(self, backend: LentBackend, model: str, reference: Backend | None) -> None:
        pairs: list[Pair] = []
        while not pairs or (is_same := is_same_model(pairs)) is None:
            prompts = [made_up_prompt() for _ in range(PROMPTS_PER_ROUND)]
            texts = self._texts_of(backend, model, prompts, reference)
            if not reference:
                return
            with self._slot(reference, model):
                ours = _references(reference, model, prompts)
            pairs += zip(ours, texts, strict=True)
        log.info(
            "%s has a regret of %.3f after %d prompts.", backend.label, regret(pairs), len(pairs)
        )
        if not is_same:
            raise _Failed(OTHER_MODEL)

    def _texts_of(
        self, backend: LentBackend, model: str, prompts: list[str], reference: Backend | None
    ) -> list[str]:
        faults: list[str] = []
        texts, slow = [], 0
        with self._slot(backend, model):
            for prompt in prompts:
                screen = Screen(has_fallback=lambda: False)
                try:
                    texts.append(
                        "".join([it.text for it in screen.passed(_reply(backend, model, prompt))])
                    )
                except BackendError as error:
                    if not (error.status and backend.is_there and backend.is_failing):
                        raise
                    raise _Failed("its engine answers with errors") from None
                faults += filter(None, [screen.fault])
                slow += bool(reference and screen.seconds_per_token > _crawling_step([reference]))
                if slow > 1:
                    raise _Failed("it writes far more slowly than the server's own backend")
        if 2 * len(faults) > len(prompts):
            raise _Failed(f"it {faults[-1]}")
        return texts

    @contextlib.contextmanager
    def _slot(self, backend: Backend, model: str) -> Iterator[None]:
        dispatcher, job = self._context.dispatcher, Job(_CLIENT, Caller("", _CLIENT), "", {})
        ticket = Ticket(job.id, job.id, dispatcher.queue.owner, model, 0, _CLIENT, holder=_CLIENT)
        ticket.aim_at([(backend.id, backend.slots)])
        claim = Claim(job, ticket, lambda: ticket.backends, lambda: False)
        try:
            is_admitted = dispatcher.admit(claim, Limits(waiting=1000)).arrival
            if not (is_admitted and dispatcher.wait(claim, time.monotonic(), _SLOT_SECONDS)):
                raise BackendError("has no free slot")
            yield
        finally:
            dispatcher.release(ticket.id, Release())

    def _note(self, backend: LentBackend, reputation: Reputation) -> None:
        reputation.checked_at = time.time()
        has_passed = reputation.passes > backend.entry.reputation.passes
        log.info(
            "%s %s a check.", backend.label, "has failed" if reputation.fault else "has passed"
        )
        stored = reputation.model_dump_json().encode()
        self._lenders.store.put(f"reputation:{backend.id}", stored, 30 * DAY)
        self._announce()
        with contextlib.suppress(DatabaseError):
            if reputation.fault == OTHER_MODEL:
                self._database.run(credits.forfeit, backend.id)
                self._context.quotas.seed(backend.lender_member)
            elif has_passed:
                self._database.run(credits.confirm, backend.id)


def _crawling_step(others: list[Backend]) -> float:
    fastest = max(backend.stats.tokens_per_second for backend in others)
    return max(_CRAWLING_SECONDS, _CRAWLING_FACTOR / fastest if fastest else 0)


def _references(backend: Backend, model: str, prompts: list[str]) -> list[list[Token]]:
    """Raises if our own engine looks broken, since no lender could then be judged by it."""

    def replies(is_scored: bool) -> list[list[Token]]:
        screens = [Screen(has_fallback=lambda: False) for _ in prompts]
        tokens = [
            _tokens_in(screen.passed(_reply(backend, model, prompt, is_scored)))
            for screen, prompt in zip(screens, prompts, strict=True)
        ]
        if 2 * sum(bool(screen.fault) for screen in screens) > len(prompts):
            raise BackendError("writes nothing that a lender could be compared with")
        return tokens

    try:
        return replies(is_scored=True)
    except InvalidRequest:
        return replies(is_scored=False)


def _reply(backend: Backend, model: str, prompt: str, is_scored: bool = False) -> Iterator[Delta]:
    if not (backend.engine and (capabilities := backend.capabilities.get(model))):
        raise BackendError("no longer has the model")
    is_scored &= "logprobs" not in capabilities.unsupported
    generation = Generation(prompt, model=capabilities.engine_model, max_tokens=_REPLY_TOKENS)
    generation.samplers, generation.is_live = dict(_GREEDY), True
    generation.options = Options(logprobs=_ALTERNATIVES if is_scored else None)
    with (
        read_timeout(_PROMPT_SECONDS),
        blaming_the_engine(),
        contextlib.closing(backend.engine.generate(generation)) as deltas,
    ):
        yield from islice(deltas, 4 * _REPLY_TOKENS)


def _tokens_in(deltas: Iterable[Delta]) -> list[Token]:
    tokens: list[Token] = []
    with blaming_the_engine():
        for delta in deltas:
            if (scores := delta.logprobs) and scores.get("top_logprobs"):
                tokens += map(Token, scores["tokens"], scores["top_logprobs"])
            elif delta.text:
                tokens.append(Token(delta.text, {}))
    return tokens
