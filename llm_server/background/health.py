"""Probes each backend on its own, so that a slow one delays no other.

A hosted API counts probes against its limits, so one process probes it, rarely, for all.
"""

import contextlib
import math
import time
from weakref import WeakKeyDictionary

import gevent
from pydantic import TypeAdapter

from llm_server.cluster.backend import Backend
from llm_server.cluster.cluster import Cluster
from llm_server.cluster.tokenizer import retry_stalled
from llm_server.llm.base import EngineInfo
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.shared_store import SharedStore
from llm_server.util.redaction import digest

_RECHECK_SECONDS = 1  # for a backend that is down
_HOSTED_RARITY = 100  # times `probe_interval`
_MAX_PAUSE_SECONDS = 30
_PROBING_SECONDS = 5
_LOOKING_SECONDS = 0.2  # between looks for another process's result
_REFUSALS = (401, 402, 403, 429)
_INFO = TypeAdapter(EngineInfo)


class HealthChecker:
    def __init__(self, cluster: Cluster, store: SharedStore) -> None:
        self._cluster = cluster
        self._store = store
        self._pauses: WeakKeyDictionary[Backend, float] = WeakKeyDictionary()
        self._probing: set[Backend] = set()
        self._counting: set[Backend] = set()

    @property
    def _hosted_interval(self) -> float:
        return _HOSTED_RARITY * self._cluster.settings.probe_interval

    def probe_due(self) -> "list[gevent.Greenlet[[Backend], None]]":
        due = [backend for backend in self._cluster.backends.values() if self._is_due(backend)]
        self._probing.update(due)
        return [gevent.spawn(self._probe, backend) for backend in due]

    def _is_due(self, backend: Backend) -> bool:
        interval = self._cluster.settings.probe_interval
        is_hosted = backend.info.is_hosted
        if backend.problem or backend.probe_failure or (backend.is_circuit_open and not is_hosted):
            interval = self._pauses.get(backend) or min(interval, _RECHECK_SECONDS)
        elif is_hosted:
            interval = self._hosted_interval
        return backend not in self._probing and time.monotonic() - backend.probed_at >= interval

    def _probe(self, backend: Backend) -> None:
        try:
            if not self._adopt_shared(backend):
                backend.probe()
                self._share(backend)
            self._back_off(backend)
        finally:
            self._probing.discard(backend)
        self._cluster.update()
        if backend.tokenizer_stalled and backend not in self._counting:
            self._counting.add(backend)
            gevent.spawn(retry_stalled, backend).link(lambda _: self._counting.discard(backend))

    def _back_off(self, backend: Backend) -> None:
        """A backend that refuses or rate-limits us is probed less and less often."""
        failure = backend.probe_failure
        if failure and failure.status and (backend.info.is_hosted or failure.status in _REFUSALS):
            pause = 2 * self._pauses.get(backend, min(self._cluster.settings.probe_interval, 1) / 2)
            self._pauses[backend] = max(min(pause, _MAX_PAUSE_SECONDS), failure.retry_after or 0)
        else:
            self._pauses.pop(backend, None)

    def _adopt_shared(self, backend: Backend) -> bool:
        """Takes another process's probe, unless this process has seen the backend fail."""
        is_new = not backend.is_checked and backend.settings.mode in (None, "openai")
        if is_new or (backend.info.is_hosted and not backend.problem):
            with contextlib.suppress(QueueUnavailable, ValueError):
                if shared := self._await_shared(backend):
                    backend.adopt_probe(_INFO.validate_json(shared))
                    return True
        return False

    def _await_shared(self, backend: Backend) -> str | None:
        """Processes that start together fall due together, so the first to ask does the probing."""
        name = _name(backend)
        turn = math.ceil(min(_PROBING_SECONDS, self._hosted_interval / 2))
        while not (shared := self._store.get(name)) and backend.info.is_hosted:
            if not self._store.throttle(name, 1, turn):
                break
            gevent.sleep(_LOOKING_SECONDS)
        return shared

    def _share(self, backend: Backend) -> None:
        if backend.info.is_hosted and not backend.probe_failure:
            seconds = 0.95 * self._hosted_interval
            with contextlib.suppress(QueueUnavailable):
                self._store.put(_name(backend), _INFO.dump_json(backend.info), seconds)


def _name(backend: Backend) -> str:
    """The name covers the backend's whole entry, so that any edit causes a new probe."""
    return f"probe:{digest(backend.settings.model_dump_json())}"
