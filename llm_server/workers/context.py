"""What all the inference workers of a process share."""

from dataclasses import dataclass

from gevent.lock import Semaphore

from llm_server.accounts.prompt_cache import PromptCache
from llm_server.accounts.quotas import Quotas
from llm_server.cluster.cluster import Cluster
from llm_server.config.live import LiveConfig
from llm_server.metrics import Metrics
from llm_server.workers.dispatcher import Dispatcher
from llm_server.workers.overflow import Overflow
from llm_server.workers.preparation import Preparer
from llm_server.workers.recorder import Recorder


@dataclass(frozen=True)
class WorkerContext:
    config: LiveConfig
    cluster: Cluster
    preparer: Preparer
    dispatcher: Dispatcher
    quotas: Quotas
    recorder: Recorder
    metrics: Metrics
    overflow: Overflow
    prompt_cache: PromptCache
    descriptors: Semaphore  # one for each connection to an engine
