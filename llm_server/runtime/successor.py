"""The installed code, as a master starts it at a reload, with a Handover on its standard input.

With no arguments it only rehearses. With the descriptors of the listener and of gunicorn's
heartbeat file, it is a worker.
"""

import json
import logging
import os
import socket
import sys
import time
from types import SimpleNamespace

from gunicorn.glogging import Logger

from llm_server.config.live import LiveConfig
from llm_server.database.connection import Database, DatabaseError
from llm_server.database.migrations import is_up_to_date
from llm_server.errors import SetupError
from llm_server.logs import configure_logging
from llm_server.queue import REDIS_LAYOUT
from llm_server.runtime.application import Application, gunicorn_options
from llm_server.runtime.handover import Handover
from llm_server.runtime.worker import Worker

log = logging.getLogger("llm_server.runtime.successor")


def main(descriptors: list[str]) -> None:
    handover = Handover(**json.load(sys.stdin))
    if descriptors:
        _serve(handover, *map(int, descriptors))
        return
    try:
        config = _checked(handover)
        options = gunicorn_options(config.settings) | {"warnings": _warnings(handover, config)}
    except SetupError as error:
        sys.exit(str(error))
    import llm_server.app  # noqa: F401

    sys.stdout.write(f"{json.dumps(options)}\n")


def _warnings(handover: Handover, config: LiveConfig) -> list[str]:
    wanted = config.source.load(handover.content.encode("latin-1"))
    changed = (
        key for key in handover.kept if getattr(wanted, key) != getattr(config.settings, key)
    )
    return [f"The change to {key} needs a restart." for key in changed]


def _check_layout(handover: Handover) -> None:
    if handover.layout != REDIS_LAYOUT:
        raise SetupError("The installed code has another layout in Redis. Restart the server.")


def _checked(handover: Handover) -> LiveConfig:
    config = handover.config()
    _check_layout(handover)
    database = Database(config.settings)
    try:
        is_ready = database.run(is_up_to_date)
    except DatabaseError as error:
        raise SetupError(f"Cannot open the {database.name}: {error.reason}") from None
    finally:
        database.close()
    if not is_ready:
        problem = "The installed code needs a migration of the database."
        raise SetupError(f"{problem} Restart the server.")
    return config


def _serve(handover: Handover, listener: int, heartbeat: int) -> None:
    try:
        _check_layout(handover)  # a worker that replaces a dead one may find still newer code
        config = handover.config()
        options = gunicorn_options(config.settings)
        app = Application(config, handover.redis_url, handover.started, options)
        opened = socket.socket(fileno=listener)
        inherited = SimpleNamespace(FAMILY=opened.family, sock=opened)
        cfg = app.cfg
        worker = Worker(0, os.getppid(), [inherited], app, cfg.timeout / 2, cfg, Logger(cfg))
        os.dup2(heartbeat, worker.tmp.fileno())
        worker.pid = os.getpid()
        configure_logging(config.settings)
        worker.init_process()
    except Exception:
        log.exception("This process could not start.")
        time.sleep(1)  # the master starts another at once
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
