"""The application for a gunicorn that someone else runs: `gunicorn -k gevent server:app`."""

import atexit
import contextlib
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from wsgiref.types import WSGIApplication

import gevent
from gevent import monkey

from llm_server.app import create_app
from llm_server.config.live import LiveConfig
from llm_server.config.loading import ConfigSource
from llm_server.errors import SetupError
from llm_server.logs import configure_logging
from llm_server.routes.description import Dialect
from llm_server.routes.dialects import DIALECTS
from llm_server.runtime.upgrade import upgrade
from llm_server.services import Services

_CLEANUP_SECONDS = 5  # before gunicorn kills the worker


def hosted_app(dialects: Sequence[Dialect] = DIALECTS) -> WSGIApplication:
    if not monkey.is_module_patched("socket"):
        raise SetupError("Run this with `gunicorn -k gevent`, and without --preload.")
    config = LiveConfig(ConfigSource.find())
    if not config.settings.redis_url:
        raise SetupError("Set redis_url: only `llm-server serve` runs a private Redis.")
    configure_logging(config.settings)
    upgrade(config.settings)
    services = Services(config, config.settings.redis_url)
    services.start()

    _drain_at_sigterm(services)

    @atexit.register
    def stop() -> None:
        with contextlib.suppress(SystemExit):  # Ctrl-C reaches a worker twice
            services.stop()

    return create_app(services, dialects)


def _drain_at_sigterm(services: Services) -> None:
    """Drains before gunicorn's own handler runs, which closes the listener at once."""
    gunicorns = signal.getsignal(signal.SIGTERM)
    if not (callable(gunicorns) and (worker := getattr(gunicorns, "__self__", None))):
        return

    def drain() -> None:
        if not _is_being_replaced(worker):
            most = max(worker.cfg.graceful_timeout - _CLEANUP_SECONDS, 0)
            services.drain(min(services.settings.shutdown_grace, most))
        gunicorns(signal.SIGTERM, None)

    signal.signal(signal.SIGTERM, lambda *_: gevent.spawn(drain))


def _is_being_replaced(worker: Any) -> bool:
    """A master that is stopping has closed its listeners. Else others will take new requests."""
    descriptors = (listener.fileno() for listener in worker.sockets)
    listeners = {f"socket:[{os.fstat(number).st_ino}]" for number in descriptors if number >= 0}
    with contextlib.suppress(OSError):
        links = Path(f"/proc/{worker.ppid}/fd").iterdir()
        return any(os.readlink(link) in listeners for link in links)
    return False
