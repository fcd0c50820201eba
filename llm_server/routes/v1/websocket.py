"""What it takes to keep a simple-websocket connection safe against slow and careless clients."""

import base64
import contextlib
import socket
import time
from collections.abc import Callable, Iterator
from wsgiref.types import WSGIEnvironment

from simple_websocket import ConnectionClosed, Server

from llm_server.deadlines import let_others_run
from llm_server.errors import ServerError
from llm_server.routes.http.body import too_large
from llm_server.routes.http.client_socket import ClientSocket
from llm_server.services import Services

_LOOK_UP_SECONDS = 0.5  # how often an idle socket checks for a shutdown
_MOST_UNREAD_FRAMES = 16
_CLOSE_SECONDS = 1


class SafeSocket(ClientSocket):
    """Stands between the library and the real socket."""

    def __init__(self, environ: WSGIEnvironment, send_timeout: float) -> None:
        super().__init__(environ)
        self._socket.settimeout(send_timeout)
        self._on_close: Callable[[], None] = lambda: None
        self._closed = False
        self.is_flooded: Callable[[], bool] = lambda: False
        self.discarding = False

    def on_close(self, callback: Callable[[], None]) -> None:
        self._on_close = callback
        if self._closed:
            callback()

    def recv(self, size: int) -> bytes:
        self.discarding = self.is_flooded()
        let_others_run()  # a client that never pauses must not own the process
        while True:
            # The timeout is for sending: a client has nothing to say during a long reply.
            with contextlib.suppress(TimeoutError):
                if not (data := self._socket.recv(size)) or not self.discarding:
                    return data
            let_others_run()

    def close(self) -> None:
        """Called when the library's reader ends. Gunicorn closes the real socket."""
        self._closed = True
        self._on_close()

    def shutdown(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def is_handshake(environ: WSGIEnvironment) -> bool:
    with contextlib.suppress(ValueError):
        nonce = base64.b64decode(environ.get("HTTP_SEC_WEBSOCKET_KEY", ""), validate=True)
        return len(nonce) == 16 and environ.get("HTTP_SEC_WEBSOCKET_VERSION") == "13"
    return False


def frames(websocket: Server, services: Services) -> Iterator[bytes | ServerError]:
    """Each request, until the socket has been idle for too long. An error is the last."""
    limit = services.settings.max_request_bytes

    def is_flooded() -> bool:
        unread = websocket.input_buffer
        too_much = websocket.incoming_message_len + sum(map(len, unread)) > limit
        return too_much or len(unread) > _MOST_UNREAD_FRAMES

    websocket.sock.is_flooded = is_flooded
    idle_since = time.monotonic()
    while not services.jobs.closed:
        left = idle_since + services.settings.websocket_idle_timeout - time.monotonic()
        if left <= 0:
            return
        frame = websocket.receive(min(left, _LOOK_UP_SECONDS))
        content = frame.encode() if isinstance(frame, str) else frame
        if websocket.sock.discarding or len(content or b"") > limit:
            yield too_large(limit)
            return
        if content is not None:
            yield content
            idle_since = time.monotonic()


def close(websocket: Server) -> None:
    with contextlib.suppress(ConnectionClosed, OSError):
        websocket.close()
    # Closing before the client has answered could reset the connection and lose our last frames.
    websocket.thread.join(_CLOSE_SECONDS)
    websocket.sock.shutdown()
    websocket.thread.join()
