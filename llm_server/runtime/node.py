"""Starts a node and everything it needs, and says in one line what stands in the way."""

import contextlib
import fcntl
import logging
import os
import resource
import shutil
import socket
import time
from dataclasses import replace

from llm_server.config.live import LiveConfig
from llm_server.config.loading import ConfigSource
from llm_server.config.schema import Settings
from llm_server.database.migrations import open_database
from llm_server.errors import SetupError
from llm_server.folders import scratch_folder
from llm_server.generation import Json
from llm_server.logs import configure_logging
from llm_server.runtime.launched_engine import EnginePlan, LaunchedEngine
from llm_server.runtime.master import Application, Master
from llm_server.runtime.private_redis import PrivateRedis

log = logging.getLogger(__name__)

_MOST_CONNECTIONS = 30_000  # per worker
_PREDECESSOR_SECONDS = 2  # the workers of a server that was just killed take a moment to die


def serve(source: ConfigSource, model: str | None = None) -> None:
    started = time.time()
    plan = EnginePlan(model) if model else None
    config = LiveConfig(replace(source, launched=plan.backend if plan else None))
    settings = config.settings
    configure_logging(settings)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, _lock_data_dir(settings))
        listener = stack.enter_context(_bind(settings))
        shutil.rmtree(scratch_folder(settings.data_dir))  # the last run's metrics
        stack.callback(shutil.rmtree, scratch_folder(settings.data_dir), ignore_errors=True)

        companions: list[PrivateRedis | LaunchedEngine] = []
        if not (redis_url := settings.redis_url):
            companions.append(redis := PrivateRedis(settings.data_dir))
            stack.callback(redis.stop)
            redis.start()
            redis.wait_until_ready()
            redis_url = redis.url
        open_database(settings).close()
        if plan:
            companions.append(engine := LaunchedEngine(plan))
            stack.callback(engine.stop)
            engine.start()
            if size := engine.context_size():
                config = LiveConfig(replace(source, launched=plan.backend | {"context_size": size}))
        if not settings.cluster:
            log.warning(
                "Waiting for a backend: give --backend or --model, or set one in the config."
            )

        options = _gunicorn_options(settings, listener.detach())
        master = Master(Application(config, redis_url, started, options), companions)
        try:
            master.run()
        except SystemExit:
            if master.failure:
                raise master.failure from None
            raise


def _lock_data_dir(settings: Settings) -> int:
    folder = settings.data_dir
    try:
        (folder / "journal").mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = os.open(folder / "lock", os.O_CREAT | os.O_WRONLY, 0o600)
    except OSError as error:
        raise SetupError(f"Cannot write to the data_dir {folder}: {error.strerror}.") from None
    deadline = time.monotonic() + _PREDECESSOR_SECONDS
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        except BlockingIOError:
            if time.monotonic() > deadline:
                _bind(
                    settings
                ).close()  # if its port is taken too, that is the plainer thing to say
                raise SetupError(
                    f"Another server is using the data_dir {folder}. Stop it, or set another."
                ) from None
            time.sleep(0.05)


def _bind(settings: Settings) -> socket.socket:
    """Done here because gunicorn would try for five seconds and log each attempt."""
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


def _gunicorn_options(settings: Settings, listener: int) -> Json:
    return {
        "bind": f"fd://{listener}",
        "backlog": 4096,
        "workers": settings.workers or min(max((os.cpu_count() or 1) // 2, 1), 4),
        "worker_class": "llm_server.runtime.worker.Worker",
        "worker_connections": min(_raise_file_limit() * 3 // 4, _MOST_CONNECTIONS),
        "worker_tmp_dir": str(scratch_folder(settings.data_dir)),
        "graceful_timeout": int(settings.shutdown_grace) + 6,
        "control_socket_disable": True,
        "forwarded_allow_ips": "",  # forwarding headers are read by us, from trusted_proxies
    }


def _raise_file_limit() -> int:
    """A stream takes two descriptors, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * _MOST_CONNECTIONS
    wanted = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
