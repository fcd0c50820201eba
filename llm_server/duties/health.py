"""Probes each backend on its own, so that a slow one delays no other."""

import time

import gevent

from llm_server.cluster.backend import Backend
from llm_server.cluster.cluster import Cluster
from llm_server.cluster.model import RECHECK_SECONDS
from llm_server.cluster.tokenizer import retry_stalled


class HealthChecker:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._probed_at: dict[Backend, float] = {}
        self._probing: set[Backend] = set()
        self._counting: set[Backend] = set()

    def probe_due(self) -> "list[gevent.Greenlet[[Backend], None]]":
        backends = self._cluster.backends.values()
        self._probed_at = {b: self._probed_at.get(b, float("-inf")) for b in backends}
        due = [backend for backend in backends if self._is_due(backend)]
        self._probing.update(due)
        return [gevent.spawn(self._probe, backend) for backend in due]

    def _is_due(self, backend: Backend) -> bool:
        interval = self._cluster.settings.probe_interval
        if backend.problem or backend.resting or backend.missed_probe:
            interval = min(interval, RECHECK_SECONDS)
        age = time.monotonic() - self._probed_at[backend]
        return backend not in self._probing and age >= interval

    def _probe(self, backend: Backend) -> None:
        self._probed_at[backend] = time.monotonic()
        try:
            backend.probe()
        finally:
            self._probing.discard(backend)
        self._cluster.update()
        if backend.tokenizer_stalled and backend not in self._counting:
            self._counting.add(backend)
            gevent.spawn(retry_stalled, backend).link(lambda _: self._counting.discard(backend))
