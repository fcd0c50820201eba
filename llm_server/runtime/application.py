"""What gunicorn runs, and with which of its options."""

import os
from typing import TYPE_CHECKING, Any

from gunicorn.app.base import BaseApplication

from llm_server.config.live import LiveConfig
from llm_server.config.schema import Settings
from llm_server.generation import Json
from llm_server.runtime.handover import Handover
from llm_server.util.folders import scratch_folder

if TYPE_CHECKING:
    from llm_server.services import Services


class Application(BaseApplication):  # type: ignore[misc]
    def __init__(self, config: LiveConfig, redis_url: str, started: float, options: Json) -> None:
        self.config = config
        self.services: Services | None = None
        self.banner = ""
        self.handover: Handover | None = None  # in the master, once it has reloaded
        self.redis_url = redis_url
        self.started = started
        self._options = options
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        # Imported in the worker: requests and redis must come after gevent has patched the sockets.
        from llm_server.app import create_app
        from llm_server.routes.dialects import DIALECTS
        from llm_server.routes.pages.status import banner
        from llm_server.services import Services

        self.banner = banner(DIALECTS, self.config.settings)
        services = Services(self.config, self.redis_url, self.started)
        services.start()
        self.services = services
        return create_app(services)


def gunicorn_options(settings: Settings) -> Json:
    return {
        "backlog": 4096,
        "workers": settings.workers or min(max((os.cpu_count() or 1) // 2, 1), 4),
        "worker_class": "llm_server.runtime.worker.Worker",
        "worker_tmp_dir": str(scratch_folder(settings.data_dir)),
        "graceful_timeout": int(settings.shutdown_grace) + 6,
        "control_socket_disable": True,
        "forwarded_allow_ips": "",  # forwarding headers are read by us, from trusted_proxies
    }
