"""The public figures: nothing here names a key, an address, a prompt or a backend's URL."""

import contextlib
import time

from llm_server.accounts.access_cache import AccessCache
from llm_server.cluster.cluster import Cluster
from llm_server.cluster.model import Model
from llm_server.errors import Unavailable
from llm_server.generation import Json
from llm_server.queue.connection import QueueUnavailable
from llm_server.queue.snapshot import QueueSnapshot, Throughput
from llm_server.workers.dispatcher import Dispatcher, queue_unavailable
from llm_server.workers.jobs import Jobs, shutting_down

_FRESH_SECONDS = 0.2


class Stats:
    def __init__(
        self,
        cluster: Cluster,
        dispatcher: Dispatcher,
        jobs: Jobs,
        access: AccessCache,
        started: float,
    ) -> None:
        self._cluster = cluster
        self._dispatcher = dispatcher
        self._jobs = jobs
        self._access = access
        self._started = started
        self._snapshot_at = float("-inf")

    def problem(self) -> str | None:
        if self._jobs.closed:
            return str(shutting_down())
        if not self._cluster.can_serve:
            return str(self._cluster.unavailable())
        dispatcher = self._dispatcher
        return None if dispatcher.connected.is_set() else str(queue_unavailable(dispatcher.outage))

    def snapshot(self, fresh_seconds: float = _FRESH_SECONDS) -> QueueSnapshot:
        dispatcher = self._dispatcher
        if dispatcher.connected.is_set() and time.monotonic() - self._snapshot_at > fresh_seconds:
            self._snapshot_at = time.monotonic()
            with contextlib.suppress(QueueUnavailable):  # the heartbeat reports an outage
                dispatcher.snapshot = dispatcher.queue.snapshot(list(self._cluster.backends))
                self._cluster.adopt(dispatcher.snapshot.backend_stats)
        return dispatcher.snapshot

    def figures(self, client: str) -> Json:
        """The waits are those that one more request of this client's would have."""
        snapshot, models = self.snapshot(), {}
        for name, model in self._cluster.models.items():
            is_held_back = bool(snapshot.waiting[model.pool]) and self._is_running(client, model)
            models[name] = _model_figures(model, snapshot, is_held_back)
            if self._access.maintenance is not None:
                models[name] |= {"online": False, "state": "maintenance"}
        default = None
        with contextlib.suppress(Unavailable):
            default = self._cluster.default().name if models else None
        problem = self.problem()
        return {
            "online": problem is None,
            "reason": problem,
            "maintenance": self._access.maintenance,
            "lenders": self._lenders(),
            "uptime_sec": round(time.time() - self._started),
            "default_model": default,
            "queue": {
                "queued": snapshot.waiting.total(),
                "processing": snapshot.processing,
                "estimated_wait_sec": models.get(default or "", {}).get("estimated_wait_sec", 0),
            },
            "models": models,
            "active_users": self._access.active_users,
        }

    def _is_running(self, client: str, model: Model) -> bool:
        with contextlib.suppress(QueueUnavailable):
            if self._dispatcher.connected.is_set():
                return self._dispatcher.queue.has_running(client, model.pool)
        return False

    def _lenders(self) -> list[str]:
        working = (backend for backend in self._cluster.backends.values() if backend.is_working)
        names = {backend.lender for backend in working if backend.lender}
        return sorted(names) if self._cluster.settings.thank_lenders else []


def _model_figures(model: Model, snapshot: QueueSnapshot, is_held_back: bool) -> Json:
    queued, slots = snapshot.waiting[model.pool], model.slots
    processing = sum(snapshot.running.get(backend.id, 0) for backend in model.backends)
    usable = [(backend.id, backend.slots) for backend in model.shown_backends()]
    held = snapshot.waiting_for_memory(model.pool)
    wait = (
        snapshot.wait_on(usable, model.pool, queued - held + 1)
        if slots and (processing >= slots or (is_held_back and queued > held))
        else 0
    )
    return {
        "online": model.state == "online",
        "state": model.state,
        "lent": "lent" in model.trusts,
        "trusted": any(backend.lender_member for backend in model.own.backends),
        "paid": "paid" in model.trusts,
        "kind": model.kind,
        "aliases": model.settings.aliases,
        "context_size": model.context_size,
        "slots": slots,
        "processing": processing,
        "queued": queued,
        "estimated_wait_sec": round(wait, 1),
        "wait_is_guess": bool(wait or queued) and snapshot.is_guess(usable, model.pool),
        "waiting_for_memory": held,
        "memory_wait_sec": round(snapshot.memory_wait(model.pool), 1),
        "tokens_per_second": round(
            snapshot.throughput.get(model.pool, Throughput()).tokens_per_second, 1
        ),
    }
