"""The gunicorn worker: gevent's, with a shutdown that waits for replies, not for connections."""

import gc
import os
import signal
import socket
import sys
from typing import Any

import gevent
from gunicorn.workers.ggevent import GeventWorker

from llm_server.deadlines import give_up_after, wait_until
from llm_server.runtime.companion import die_with_parent

_LAST_BYTES_SECONDS = 1
_ALLOCATIONS_PER_COLLECTION = 20_000


class Worker(GeventWorker):  # type: ignore[misc]
    _responses = 0

    def init_process(self) -> None:
        die_with_parent(signal.SIGKILL)
        gevent.config.track_greenlet_tree = False  # it records a stack for every spawn
        super().init_process()

    def run(self) -> None:
        if self.age == 1:  # not the master, which cannot import the routes
            print(self.app.banner, flush=True)  # noqa: T201
        # Gunicorn reads some thirty settings for each request, each through two Python calls.
        self.cfg.__dict__.update(
            {name: setting.get() for name, setting in self.cfg.settings.items()}
        )
        # A request's objects die by reference count, so the collector need not look often, and
        # never at what was imported.
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        super().run()

    def timeout_ctx(self) -> gevent.Timeout:
        """Covers the wait for a request's headers, and so an idle connection too."""
        return give_up_after(self.app.config.settings.request_timeout)

    def handle_request(self, listener: Any, request: Any, client: socket.socket, peer: Any) -> None:
        self._responses += 1
        client.settimeout(self.app.config.settings.send_timeout)
        try:
            super().handle_request(listener, request, client, peer)
        except TimeoutError:  # the client stopped reading
            raise StopIteration from None
        finally:
            self._responses -= 1
        client.settimeout(None)

    def handle_exit(self, *_: object) -> None:
        gevent.spawn(self._stop, self.app.config.settings.shutdown_grace)

    def handle_quit(self, *_: object) -> None:
        gevent.spawn(self._stop, 0)

    def _stop(self, grace: float) -> None:
        """The listener stays open meanwhile, so that /health can tell a load balancer."""
        if services := self.app.services:
            services.drain(grace)
            wait_until(lambda: not self._responses, _LAST_BYTES_SECONDS)
            services.stop()
        sys.stderr.flush()
        os._exit(0)
