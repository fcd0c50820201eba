"""The gunicorn worker: gevent's, with a shutdown that waits for replies, not for connections."""

import contextlib
import gc
import os
import signal
import socket
import sys
from functools import partial
from itertools import chain
from typing import Any, ClassVar

import gevent
from gevent.pool import Pool
from gevent.server import StreamServer
from gunicorn.http.errors import NoMoreData
from gunicorn.http.message import Request
from gunicorn.http.parser import RequestParser
from gunicorn.workers.ggevent import GeventWorker

from llm_server.resources.connections import ClientConnections
from llm_server.runtime.child_process import die_with_parent
from llm_server.runtime.handover import WorkerStages
from llm_server.util.deadlines import give_up_after, wait_until

_LAST_BYTES_SECONDS = 1
_ALLOCATIONS_PER_COLLECTION = 20_000
_MAX_HEADER_BYTES = 64 << 10
_LOOK_SECONDS = 0.2
_QUIET_SECONDS = 1  # after which a kept-alive connection is unlikely to be bringing a request


def _refusal(status: bytes, message: bytes, code: bytes) -> bytes:
    body = b'{"error":{"message":"%b","code":"%b"}}' % (message, code)
    return (
        b"HTTP/1.1 %b\r\nContent-Type: application/json\r\nRetry-After: 5\r\n"
        b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)
    )


_TOO_MANY = _refusal(
    b"429 Too Many Requests", b"Your address has too many connections.", b"rate_limit_exceeded"
)
_FULL = _refusal(
    b"503 Service Unavailable", b"The server holds too many large headers.", b"server_full"
)


class _BoundedRequest(Request):  # type: ignore[misc]
    """Gunicorn limits each header but has no setting for their sum, which it lets reach 800 KB."""

    connections: ClassVar[ClientConnections]

    def parse(self, unreader: Any) -> Any:
        self.max_buffer_headers = _MAX_HEADER_BYTES
        unused = super().parse(unreader)
        self._take_room(sum(map(len, chain.from_iterable(self.headers))))
        return unused

    def read_into(self, unreader: Any, buf: bytearray, stop: bool = False) -> None:
        self._take_room(len(buf))
        super().read_into(unreader, buf, stop)

    def _peer_is_trusted_proxy(self) -> bool:
        """We read the forwarding headers ourselves. Gunicorn would parse the address to say so."""
        return False

    def _take_room(self, size: int) -> None:
        if not self.connections.has_room_for_head(size):
            self.unreader.sock.sendall(_FULL)
            _linger(self.unreader.sock)
            raise NoMoreData  # on which gunicorn closes without a word


class Worker(GeventWorker):  # type: ignore[misc]
    alive: bool  # once it is false, gunicorn ends each connection after its next answer
    _responses = 0

    def init_process(self) -> None:
        die_with_parent(signal.SIGKILL)
        if handover := self.app.handover:
            handover.become_worker(self.sockets[0].fileno(), self.tmp.fileno())
        gevent.config.track_greenlet_tree = False  # it records a stack for every spawn
        RequestParser.mesg_class = _BoundedRequest
        gc.disable()  # while the app is imported, which leaves little garbage
        super().init_process()

    def init_signals(self) -> None:
        super().init_signals()
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "alive", False))

    def run(self) -> None:
        if self.age == 1:  # not the master, which cannot import the routes
            print(self.app.banner, flush=True)  # noqa: T201
        # Gunicorn reads some thirty settings for each request, each through two Python calls.
        values = {name: setting.get() for name, setting in self.cfg.settings.items()}
        self.cfg.__dict__.update(values)
        # A request's objects die by reference count, so the collector need not look often, and
        # never at what was imported.
        gc.freeze()
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        gc.enable()
        self._connections = _BoundedRequest.connections = self.app.services.connections
        stages = WorkerStages(self.app.config.settings.data_dir)
        server = self._listen()
        stages.leave("ready")
        while self.alive:
            self.notify()
            gevent.sleep(_LOOK_SECONDS)
        server.close()
        gevent.sleep(_LOOK_SECONDS)  # one that was accepted last has yet to be counted
        self._retire(stages)

    def _listen(self) -> StreamServer:
        (listener,) = self.sockets
        listener.setblocking(True)
        server = StreamServer(
            listener, partial(self.handle, listener), spawn=Pool(self._connections.most)
        )
        server.max_accept = 1  # so that the workers share a burst
        server.start()
        return server

    def _retire(self, stages: WorkerStages) -> None:
        """Finishes this worker's requests, however long that takes, once others have taken over."""
        self._connections.is_retiring = True
        gevent.spawn_later(_QUIET_SECONDS + 2 * _LOOK_SECONDS, stages.leave, "retired")
        while self._connections or self.app.services.jobs:
            self.notify()
            gevent.sleep(_LOOK_SECONDS)
            self._connections.close_answered(_QUIET_SECONDS)
        self._stop(0)

    def handle(self, listener: Any, client: socket.socket, peer: Any) -> None:
        try:
            if self._connections.admit(client, peer[0]):
                super().handle(listener, client, peer)
            else:
                _turn_away(client)
        finally:
            self._connections.forget()

    def timeout_ctx(self) -> gevent.Timeout:
        """Covers the wait for a request's headers, and so an idle connection too."""
        return give_up_after(self.app.config.settings.request_timeout)

    def handle_request(self, listener: Any, request: Any, client: socket.socket, peer: Any) -> None:
        self._responses += 1
        self._connections.note_busy()
        client.settimeout(self.app.config.settings.send_timeout)
        try:
            super().handle_request(listener, request, client, peer)
        except TimeoutError:  # the client stopped reading
            raise StopIteration from None
        finally:
            self._responses -= 1
        client.settimeout(None)
        self._connections.note_idle(has_been_answered=True)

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


def _turn_away(client: socket.socket) -> None:
    """The request is read first, since closing with it unread would lose our answer."""
    with contextlib.suppress(OSError):
        with give_up_after(0.1):
            client.recv(1 << 16)
        client.sendall(_TOO_MANY)
    _linger(client)


def _linger(client: socket.socket) -> None:
    with contextlib.suppress(OSError), give_up_after(0.1):
        client.shutdown(socket.SHUT_WR)
        client.recv(1 << 16)
