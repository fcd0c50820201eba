"""What WSGI hides about a client's connection: that it has closed, or is ready for more."""

import contextlib
import os
import socket
import ssl
from collections.abc import Callable
from typing import Any
from wsgiref.types import WSGIEnvironment

from gevent.lock import Semaphore

from llm_server.util.deadlines import give_up_after, readable, yield_to_loop
from llm_server.util.fd_limits import has_unread_bytes

SOCKET = "gunicorn.socket"

_LINGER_SECONDS = 2


class ClientSocket:
    def __init__(self, environ: WSGIEnvironment) -> None:
        self._socket: socket.socket = environ[SOCKET]
        self._descriptor = self._socket.fileno()
        self._watcher: Any = None
        self._unsent = b""
        self._sending = Semaphore()
        # Whether bytes can be written to the descriptor as they are, and HTTP's chunks are in use.
        is_encrypted = isinstance(self._socket, ssl.SSLSocket)
        self.is_plain = not is_encrypted and environ["SERVER_PROTOCOL"] == "HTTP/1.1"

    def offer(self, data: bytes) -> bool:
        """Sends what can be sent without waiting. False means that `sendall` must finish the
        job."""
        try:
            is_free = not self._unsent and not self._sending.locked()
            sent = os.write(self._descriptor, data) if is_free else 0
        except OSError:  # full, or broken, which `sendall` will find out
            sent = 0
        self._unsent += data[sent:]
        return not self._unsent

    def sendall(self, data: bytes = b"") -> None:
        with self._sending:  # or a websocket's pong could land inside a half-sent frame
            data, self._unsent = self._unsent + data, b""
            self._socket.sendall(data)

    def watch(self, on_close: Callable[[], None]) -> None:
        """A server that is not writing would not otherwise notice that its client has left."""

        def check() -> None:
            self.stop_watching()
            # Readable with nothing to read means closed. Anything else is the next request.
            if not has_unread_bytes(self._descriptor):
                on_close()

        self._watcher = readable(self._descriptor)
        self._watcher.start(check)

    def stop_watching(self) -> None:
        if self._watcher is not None:
            self._watcher.stop()
            self._watcher.close()
            self._watcher = None


def hang_up(client: socket.socket) -> None:
    """Ends a connection on which the client may still be sending. Closing at once would lose our
    answer, and reading it all would let the client keep us busy."""
    with contextlib.suppress(OSError), give_up_after(_LINGER_SECONDS):
        client.shutdown(socket.SHUT_WR)
        while client.recv(1 << 18):
            yield_to_loop()
    raise StopIteration  # gunicorn's signal to close without reading on
