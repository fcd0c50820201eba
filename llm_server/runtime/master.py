"""The gunicorn master, which also looks after the private Redis and the launched engine.

It keeps the code with which it started. After a reload, each worker that it forks turns at once
into a fresh Python, and so runs the code that is installed.
"""

import logging
import os
import signal
import time
from collections.abc import Callable, Sequence

from gunicorn.arbiter import Arbiter

from llm_server.errors import SetupError
from llm_server.logs import configure_logging
from llm_server.queue import REDIS_LAYOUT
from llm_server.runtime.application import Application
from llm_server.runtime.handover import Handover, Outcome, WorkerStages, write_outcome
from llm_server.runtime.launched_engine import LaunchedEngine
from llm_server.runtime.lock import publish_pid
from llm_server.runtime.private_redis import PrivateRedis

log = logging.getLogger(__name__)

_STARTING_SECONDS = 60
_RETIRING_SECONDS = 5


class Master(Arbiter):  # type: ignore[misc]
    num_workers: int

    def __init__(self, app: Application, children: Sequence[PrivateRedis | LaunchedEngine]) -> None:
        self._children = children
        self._data_dir = app.config.settings.data_dir
        self._stages = WorkerStages(self._data_dir)
        self._retired: set[int] = set()
        self.failure: SetupError | None = None
        super().__init__(app)
        configure_logging(app.config.settings)  # gunicorn has just put its own handlers in

    def start(self) -> None:
        super().start()
        publish_pid(self._data_dir)

    def manage_workers(self) -> None:
        # A new worker starts from these settings, and the file may be broken just then.
        self.app.config.refresh(quietly=True)
        try:
            for child in self._children:
                child.look_after()
        except SetupError as error:
            self.failure = error
            raise StopIteration from None
        self._retired &= self.WORKERS.keys()
        self._stages.keep_only(self.WORKERS)
        serving = [pid for pid in self.WORKERS if pid not in self._retired]
        for _ in range(self.num_workers - len(serving)):
            self.spawn_worker()
        self._retired.update(serving[self.num_workers :])
        self._dismiss_retired()

    def _dismiss_retired(self) -> None:
        """The signal is repeated, since a worker that is still starting may miss it."""
        for pid in self._retired & self.WORKERS.keys():
            if not self._stages.have("retired", [pid]):
                self.kill_worker(pid, signal.SIGHUP)

    def spawn_worker(self) -> int:
        try:
            return int(super().spawn_worker())
        except SystemExit as end:
            if os.getpid() != self.pid:  # a forked worker must not run the master's clean-up
                os._exit(end.code if isinstance(end.code, int) else 1)
            raise

    def handle_hup(self) -> None:
        began = time.time()
        log.info("Reloading, at SIGHUP.")
        try:
            outcome = Outcome("", self._reload())
            for warning in outcome.warnings:
                log.warning("%s", warning)
            log.info("Reloaded. The old processes finish the requests that they have.")
        except SetupError as error:
            outcome = Outcome(str(error))
            log.error("Not reloaded: %s", outcome.problem.replace("\n", "; "))
        write_outcome(self._data_dir, began, outcome)

    def handle_usr2(self) -> None:
        log.info("SIGUSR2 is ignored: only one server can use a data_dir at a time.")

    def _reload(self) -> list[str]:
        """Returns warnings for the admin."""
        app = self.app
        handover = Handover.of(app.config, app.redis_url, app.started, REDIS_LAYOUT)
        workers, grace, warnings = handover.rehearse()
        old, earlier = self.WORKERS.keys() - self._retired, app.handover
        app.handover = handover
        new = {self.spawn_worker() for _ in range(workers)}

        def has_settled() -> bool:
            return not new <= self.WORKERS.keys() or self._stages.have("ready", new)

        if not (self._wait(has_settled, _STARTING_SECONDS) and new <= self.WORKERS.keys()):
            app.handover = earlier
            self._retire(new)
            raise SetupError("A new process did not start. The server's log has the reason.")
        self.num_workers = workers
        self.cfg.set("graceful_timeout", max(grace, self.cfg.graceful_timeout))
        self._retire(old)
        return warnings

    def _retire(self, pids: set[int]) -> None:
        self._retired |= pids
        self._dismiss_retired()
        self._wait(
            lambda: self._stages.have("retired", pids & self.WORKERS.keys()), _RETIRING_SECONDS
        )

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.02)
            self.reap_workers()
        return condition()
