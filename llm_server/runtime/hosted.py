"""The application for a gunicorn that someone else runs: `gunicorn -k gevent server:app`."""

import atexit
import contextlib
from collections.abc import Sequence
from wsgiref.types import WSGIApplication

from gevent import monkey

from llm_server.app import create_app
from llm_server.config.live import LiveConfig
from llm_server.config.loading import ConfigSource
from llm_server.database.migrations import open_database
from llm_server.errors import SetupError
from llm_server.logs import configure_logging
from llm_server.routes.description import Dialect
from llm_server.routes.dialects import DIALECTS
from llm_server.services import Services


def hosted_app(dialects: Sequence[Dialect] = DIALECTS) -> WSGIApplication:
    if not monkey.is_module_patched("socket"):
        raise SetupError("Run this with `gunicorn -k gevent`, and without --preload.")
    config = LiveConfig(ConfigSource.find())
    if not config.settings.redis_url:
        raise SetupError("Set redis_url: only `llm-server serve` runs a private Redis.")
    configure_logging(config.settings)
    open_database(config.settings).close()
    services = Services(config, config.settings.redis_url)
    services.start()

    @atexit.register
    def stop() -> None:
        with contextlib.suppress(SystemExit):  # Ctrl-C reaches a worker twice
            services.stop()

    return create_app(services, dialects)
