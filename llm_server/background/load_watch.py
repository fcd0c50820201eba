"""Watches the backends that this process is using, to learn their slots and cache hit rates."""

import contextlib
import logging
import math
import time
from collections import defaultdict
from dataclasses import replace
from weakref import WeakKeyDictionary

import gevent
import orjson

from llm_server.cluster.backend import Backend
from llm_server.cluster.slot_learning import Notes, learn_hit_rate, learn_slots
from llm_server.errors import BackendError, InvalidRequest
from llm_server.llm.base import LLMBackend, Load
from llm_server.queue.backends import Observation, Silent
from llm_server.queue.connection import QueueUnavailable
from llm_server.wire.failures import read_timeout
from llm_server.workers.attempt import Attempt
from llm_server.workers.dispatcher import Dispatcher

log = logging.getLogger(__name__)

LEARNING_SECONDS = 0.5  # between samples, for the whole cluster

_KNOWN_SECONDS = 3  # the same, where the slots are known
_LOOKS, _BETWEEN_LOOKS = 3, 0.1  # at requests that wait inside an engine, which many do briefly
_TIMEOUT_SECONDS = 2
_LONG_PROMPT_TOKENS = 4096  # By default vLLM reads so many in two steps, on most machines.
_SLOW_PROMPT_TOKENS_PER_SECOND = 2000


class LoadWatch:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._sampling: set[Backend] = set()
        self._quickest: WeakKeyDictionary[Backend, float] = WeakKeyDictionary()  # first token
        self._tells_nothing: WeakKeyDictionary[LLMBackend, bool] = WeakKeyDictionary()

    def watch(self) -> None:
        """Samples each backend in its own greenlet, so that a slow engine delays no other."""
        attempts = defaultdict(list)
        for claim in self._dispatcher.claims.values():
            if claim.attempt and not claim.attempt.ended:
                attempts[claim.attempt.backend].append(claim.attempt)
        for backend in attempts.keys() - self._sampling:
            if self._dispatcher.connected.is_set():
                self._sampling.add(backend)
                gevent.spawn(self._watch, backend, attempts[backend])

    def _watch(self, backend: Backend, attempts: list[Attempt]) -> None:
        queue = self._dispatcher.queue
        every = _KNOWN_SECONDS if backend.known_slots else LEARNING_SECONDS
        try:
            with contextlib.suppress(QueueUnavailable):  # the heartbeat reports an outage
                if backend.stats.has_hung and _is_answering(attempts):
                    queue.report_health(backend.id, "answering")
                if seen := queue.observe(backend.id, every, self._silent(backend, attempts)):
                    self._sample(backend, seen)
        finally:
            self._sampling.discard(backend)

    def _silent(self, backend: Backend, attempts: list[Attempt]) -> Silent:
        silent = [attempt for attempt in attempts if not attempt.first_token]
        return Silent(
            all=len(silent),
            overdue=self._overdue(backend, attempts, silent),
            long=sum(attempt.prompt_tokens > _LONG_PROMPT_TOKENS for attempt in silent),
            sliced=sum(attempt.slices is not None for attempt in silent),
        )

    def _overdue(self, backend: Backend, attempts: list[Attempt], silent: list[Attempt]) -> int:
        """Counts the attempts that seem to be queued inside the engine. An attempt that a later one
        has overtaken is merely slow, and a sliced one is slow on purpose."""
        times = ((attempt.began, attempt.first_token) for attempt in attempts)
        begun = [(began, first_token - began) for began, first_token in times if first_token]
        quickest = min([self._quickest.get(backend, math.inf), *(wait for _, wait in begun)])
        self._quickest[backend] = quickest
        latest = max((began for began, _ in begun), default=0)
        return sum(
            attempt.began > latest
            and not attempt.slices
            and attempt.seconds
            > 0.5 + 3 * quickest + attempt.prompt_tokens / _SLOW_PROMPT_TOKENS_PER_SECOND
            for attempt in silent
        )

    def _sample(self, backend: Backend, seen: Observation) -> None:
        try:
            reported = self._reported_load(backend)
        except (BackendError, InvalidRequest):  # the probes judge its health
            return
        writing = max(seen.running - seen.silent.all, 0)
        load = reported or Load(writing, seen.silent.overdue)
        notes, slots = Notes(**orjson.loads(seen.notes or "{}")), seen.slots
        # While an engine reads a long prompt it starts nobody else, however many slots it has.
        is_reading = seen.silent.long and load.running > writing
        # vLLM's gauges change only between steps, so they may show a slice as waiting throughout.
        may_be_slices = reported and load.waiting <= seen.silent.sliced
        is_misleading = load.waiting and (is_reading or may_be_slices)
        if not backend.known_slots and slots and not is_misleading:
            slots = learn_slots(slots, load, bool(seen.is_awaited), notes, time.time())
        if slots != seen.slots:
            log.info("%s now runs %d at a time.", backend.label, slots)
        surplus = max(seen.running - slots, 0) if slots < seen.slots else 0
        hit_rate = learn_hit_rate(load, notes)
        self._dispatcher.queue.learn(backend.id, slots, orjson.dumps(notes), hit_rate, surplus)

    def _reported_load(self, backend: Backend) -> Load | None:
        engine = backend.engine
        if engine is None or engine in self._tells_nothing:
            return None
        try:
            load = _settled_load(engine, looks=1 if backend.known_slots else _LOOKS)
        except BackendError as error:
            if not 400 <= (error.status or 0) < 500:
                raise
            load = None  # as behind a gateway that passes only /v1
        if load is None:
            self._tells_nothing[engine] = True
        return load


def _settled_load(engine: LLMBackend, looks: int) -> Load | None:
    with read_timeout(_TIMEOUT_SECONDS):
        load = engine.load()
        for _ in range(looks - 1):
            if not load or not load.waiting:
                break
            gevent.sleep(_BETWEEN_LOOKS)
            if again := engine.load():
                running = max(load.running, again.running)
                waiting = min(load.waiting, again.waiting)
                load = replace(again, running=running, waiting=waiting)
        return load


def _is_answering(attempts: list[Attempt]) -> bool:
    """Tells whether the newest attempt has just begun its reply. An older one may be what hung."""
    newest = max(attempts, key=lambda attempt: attempt.began)
    return newest.first_token is not None and time.monotonic() - newest.first_token < 3
