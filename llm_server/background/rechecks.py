"""Asks a failing backend for one token. Otherwise only a member's request could clear its name."""

import contextlib

from llm_server.cluster.backend import Backend
from llm_server.cluster.cluster import Cluster
from llm_server.errors import BackendError, ServerError, blaming_the_engine
from llm_server.generation import Generation
from llm_server.wire.failures import read_timeout
from llm_server.workers.dispatcher import Dispatcher

RECHECK_SECONDS = 10


def recheck_failing(cluster: Cluster, dispatcher: Dispatcher) -> None:
    for backend in list(cluster.backends.values()):
        is_quiet = backend.stats.failed_ago > RECHECK_SECONDS and not backend.is_circuit_open
        is_idle = is_quiet and not dispatcher.snapshot.running.get(backend.id)
        if backend.is_failing and backend.is_working and is_idle and _answers(backend):
            dispatcher.call_if_connected(dispatcher.queue.report_health, backend.id, "recovered")


def _answers(backend: Backend) -> bool:
    models = [it for name, it in backend.capabilities.items() if name in (backend.loaded or [name])]
    if not (backend.engine and models):
        return False
    greeting = Generation(model=models[0].engine_model, max_tokens=1)
    greeting.messages = [{"role": "user", "content": "Hi"}]
    with contextlib.suppress(BackendError, ServerError), read_timeout(30), blaming_the_engine():
        return bool(list(backend.engine.generate(greeting)))
    return False
