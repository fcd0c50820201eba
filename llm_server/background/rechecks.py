"""Asks a failing backend for one token. Otherwise only a member's request could clear its name."""

import contextlib

from llm_server.cluster.backend import Backend
from llm_server.cluster.cluster import Cluster
from llm_server.errors import BackendError, ServerError, blaming_the_engine
from llm_server.generation import Generation
from llm_server.tasks import Embedding, Rerank
from llm_server.wire.failures import read_timeout
from llm_server.workers.dispatcher import Dispatcher

RECHECK_SECONDS = 10


def recheck_failing(cluster: Cluster, dispatcher: Dispatcher) -> None:
    for backend in list(cluster.backends.values()):
        is_quiet = backend.stats.failed_ago > RECHECK_SECONDS and not backend.is_circuit_open
        is_idle = is_quiet and not dispatcher.snapshot.running.get(backend.id)
        is_free = backend.is_working and backend.trust != "paid"
        if backend.is_failing and is_free and is_idle and _answers(backend, cluster):
            dispatcher.call_if_connected(dispatcher.queue.report_health, backend.id, "recovered")


def _answers(backend: Backend, cluster: Cluster) -> bool:
    names = [name for name in backend.models if name in (backend.loaded or [name])]
    if not (backend.engine and names and (model := cluster.find(names[0]))):
        return False
    name = model.capabilities_of(backend).engine_model
    with contextlib.suppress(BackendError, ServerError), read_timeout(30), blaming_the_engine():
        if model.kind == "embedding":
            return bool(backend.engine.embed(Embedding(["Hi"], name)))
        if model.kind == "rerank":
            return bool(backend.engine.rerank(Rerank(["Hi"], name, query="Hi")))
        greeting = Generation(
            model=name, max_tokens=1, messages=[{"role": "user", "content": "Hi"}]
        )
        return bool(list(backend.engine.generate(greeting)))
    return False
