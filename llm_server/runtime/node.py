"""Starts a node and everything it needs, and says in one line what stands in the way."""

import contextlib
import logging
import os
import shutil
import socket
import time
from collections.abc import Sequence
from dataclasses import replace

from llm_server.config.live import LiveConfig
from llm_server.config.loading import ConfigSource
from llm_server.config.schema import Settings
from llm_server.errors import SetupError
from llm_server.logs import configure_logging
from llm_server.runtime.application import Application, gunicorn_options
from llm_server.runtime.launched_engine import EnginePlan, LaunchedEngine
from llm_server.runtime.lock import lock_data_dir
from llm_server.runtime.master import Master
from llm_server.runtime.private_redis import PrivateRedis
from llm_server.runtime.upgrade import upgrade
from llm_server.util import fd_limits
from llm_server.util.folders import scratch_folder

log = logging.getLogger(__name__)


def serve(source: ConfigSource, model: str | None = None, flags: Sequence[str] = ()) -> None:
    started = time.time()
    plan = EnginePlan(model, flags) if model else None
    config = LiveConfig(replace(source, launched=plan.backend if plan else None))
    settings = config.settings
    configure_logging(settings)
    fd_limits.raise_limit()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, _lock_data_dir(settings))
        listener = stack.enter_context(_bind(settings))
        shutil.rmtree(scratch_folder(settings.data_dir))  # the last run's metrics
        stack.callback(shutil.rmtree, scratch_folder(settings.data_dir), ignore_errors=True)

        children: list[PrivateRedis | LaunchedEngine] = []
        if not (redis_url := settings.redis_url):
            children.append(redis := PrivateRedis(settings.data_dir))
            stack.callback(redis.stop)
            redis.start()
            redis.wait_until_ready()
            redis_url = redis.url
        upgrade(settings)
        if plan:
            children.append(engine := LaunchedEngine(plan))
            stack.callback(engine.stop)
            engine.start()
            if size := engine.context_size():
                config = LiveConfig(replace(source, launched=plan.backend | {"context_size": size}))
        if not settings.cluster:
            log.warning(
                "Waiting for a backend: give --backend or --model, set one in the config, "
                "or have a member lend one."
            )

        options = gunicorn_options(settings) | {"bind": f"fd://{listener.detach()}"}
        master = Master(Application(config, redis_url, started, options), children)
        try:
            master.run()
        except SystemExit:
            if master.failure:
                raise master.failure from None
            raise


def _lock_data_dir(settings: Settings) -> int:
    if (lock := lock_data_dir(settings.data_dir)) is not None:
        return lock
    _bind(settings).close()  # if its port is taken too, that is the plainer thing to say
    folder = settings.data_dir
    raise SetupError(f"Another server is using the data_dir {folder}. Stop it, or set another.")


def _bind(settings: Settings) -> socket.socket:
    """Gunicorn would try to bind for five seconds, and log each attempt."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except (OSError, TypeError) as error:
        listener.close()
        reason = getattr(error, "strerror", error)
        raise SetupError(
            f"Cannot listen on {settings.host} port {settings.port}: {reason}. "
            "Choose another with --host or --port."
        ) from None
    return listener
