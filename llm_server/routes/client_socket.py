"""What WSGI hides about a client's connection: that it has closed, and how to close it."""

import contextlib
import fcntl
import socket
import termios
from collections.abc import Callable
from typing import Any
from wsgiref.types import WSGIEnvironment

import gevent

from llm_server.deadlines import give_up_after, let_others_run

SOCKET = "gunicorn.socket"

_READABLE = 1
_NOTHING = bytes(4)
_LINGER_SECONDS = 2


class ClientSocket:
    def __init__(self, environ: WSGIEnvironment) -> None:
        self._socket: socket.socket = environ[SOCKET]
        self._watcher: Any = None

    def watch(self, on_close: Callable[[], None]) -> None:
        """A server that is not writing would not otherwise notice that its client has left."""
        descriptor = self._socket.fileno()

        def check() -> None:
            self.stop_watching()
            # Readable with nothing to read means closed. Anything else is the next request.
            if fcntl.ioctl(descriptor, termios.FIONREAD, _NOTHING) == _NOTHING:
                on_close()

        self._watcher = gevent.get_hub().loop.io(descriptor, _READABLE)
        self._watcher.start(check)

    def stop_watching(self) -> None:
        if self._watcher is not None:
            self._watcher.stop()
            self._watcher.close()
            self._watcher = None


def hang_up(client: socket.socket) -> None:
    """End a connection on which the client may still be sending. Closing at once would reset it and
    lose our answer; reading it all would let the client keep us busy."""
    with contextlib.suppress(OSError), give_up_after(_LINGER_SECONDS):
        client.shutdown(socket.SHUT_WR)
        while client.recv(1 << 16):
            let_others_run()
    raise StopIteration  # gunicorn's signal to close without reading on
