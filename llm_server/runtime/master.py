"""The gunicorn master, which also looks after the companions."""

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gunicorn.app.base import BaseApplication
from gunicorn.arbiter import Arbiter

from llm_server.config.live import LiveConfig
from llm_server.errors import SetupError
from llm_server.generation import Json
from llm_server.logs import configure_logging
from llm_server.runtime.launched_engine import LaunchedEngine
from llm_server.runtime.private_redis import PrivateRedis

if TYPE_CHECKING:
    from llm_server.services import Services

log = logging.getLogger(__name__)


class Application(BaseApplication):  # type: ignore[misc]
    def __init__(self, config: LiveConfig, redis_url: str, started: float, options: Json) -> None:
        self.config = config
        self.services: Services | None = None
        self.banner = ""
        self._redis_url = redis_url
        self._started = started
        self._options = options
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        # Imported in the worker: requests and redis must come after gevent has patched the sockets.
        from llm_server.app import create_app
        from llm_server.routes.dialects import DIALECTS
        from llm_server.routes.pages.connections import banner
        from llm_server.services import Services

        self.banner = banner(DIALECTS, self.config.settings)
        services = Services(self.config, self._redis_url, self._started)
        services.start()
        self.services = services
        return create_app(services)


class Master(Arbiter):  # type: ignore[misc]
    def __init__(
        self, app: Application, companions: Sequence[PrivateRedis | LaunchedEngine]
    ) -> None:
        self._companions = companions
        self.failure: SetupError | None = None
        super().__init__(app)
        configure_logging(app.config.settings)  # gunicorn has just put its own handlers in

    def manage_workers(self) -> None:
        # A new worker starts from these settings, and the file may be broken just then.
        self.app.config.refresh(quietly=True)
        try:
            for companion in self._companions:
                companion.look_after()
        except SetupError as error:
            self.failure = error
            raise StopIteration from None
        super().manage_workers()

    def spawn_worker(self) -> int:
        try:
            return int(super().spawn_worker())
        except SystemExit as end:
            if os.getpid() != self.pid:  # a forked worker must not run the master's clean-up
                os._exit(end.code if isinstance(end.code, int) else 1)
            raise

    def handle_hup(self) -> None:
        log.info("SIGHUP is not needed: edits to the config apply by themselves.")

    def handle_usr2(self) -> None:
        log.info("SIGUSR2 is ignored: only one server can use a data_dir at a time.")
