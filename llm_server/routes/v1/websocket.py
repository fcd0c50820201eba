"""What it takes to keep a simple-websocket connection safe against slow and careless clients."""

import base64
import contextlib
import math
import socket
import sys
import time
from collections.abc import Callable, Iterator
from wsgiref.types import WSGIEnvironment

from flask import request
from gevent.lock import Semaphore
from simple_websocket import ConnectionClosed, Server

from llm_server.errors import Forbidden, ServerError
from llm_server.routes.http.callers import addresses
from llm_server.routes.http.client_socket import ClientSocket
from llm_server.routes.http.receiving import reservation_of, too_large
from llm_server.services import Services
from llm_server.util.deadlines import yield_to_loop

_MAX_UNREAD_FRAMES = 16
_CLOSE_SECONDS = 1
_MAX_IF_BLOCKED = 64 << 10
_COSTLY_READ_SECONDS = 0.002

_inflating_in_turn = Semaphore()


class SafeSocket(ClientSocket):
    """Stands between the library and the real socket."""

    def __init__(self, environ: WSGIEnvironment, send_timeout: float) -> None:
        super().__init__(environ)
        self._socket.settimeout(send_timeout)
        self._on_close: Callable[[], None] = lambda: None
        self._closed = False
        self._read_at = math.inf
        # A lender's tunnel is never compressed, and would seem dead if it waited its turn.
        may_inflate = "HTTP_SEC_WEBSOCKET_EXTENSIONS" in environ
        self._after_costly_read = _inflating_in_turn if may_inflate else contextlib.nullcontext()
        self.is_flooded: Callable[[], bool] = lambda: False
        self.discarding = False

    def on_close(self, callback: Callable[[], None]) -> None:
        self._on_close = callback
        if self._closed:
            callback()

    def recv(self, size: int) -> bytes:
        self.discarding = self.is_flooded()
        self._pause_if_costly()
        yield_to_loop()  # a client that never pauses must not own the process
        while True:
            # The timeout is for sending: a client has nothing to say during a long reply.
            with contextlib.suppress(TimeoutError):
                if not (data := self._socket.recv(size)) or not self.discarding:
                    with self._after_costly_read:
                        self._read_at = time.monotonic()
                    return data
            yield_to_loop()

    def _pause_if_costly(self) -> None:
        """One read may inflate to 16 MiB. Every stream moves on before the next such read."""
        if time.monotonic() - self._read_at > _COSTLY_READ_SECONDS:
            with self._after_costly_read:
                yield_to_loop()
        self._read_at = math.inf

    def close(self) -> None:
        """The library calls this when its reader ends. Gunicorn closes the real socket."""
        self._closed = True
        self._on_close()
        self._pause_if_costly()

    def shutdown(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def is_handshake(environ: WSGIEnvironment) -> bool:
    with contextlib.suppress(ValueError):
        nonce = base64.b64decode(environ.get("HTTP_SEC_WEBSOCKET_KEY", ""), validate=True)
        return len(nonce) == 16 and environ.get("HTTP_SEC_WEBSOCKET_VERSION") == "13"
    return False


def text_frame(utf8: bytes) -> bytes:
    """Builds an uncompressed frame. The library's way took a fifth of a token's CPU."""
    if (size := len(utf8)) < 126:
        return b"\x81%c%b" % (size, utf8)
    if size < 1 << 16:
        return b"\x81\x7e" + size.to_bytes(2) + utf8
    return b"\x81\x7f" + size.to_bytes(8) + utf8


def frames(websocket: Server, services: Services) -> Iterator[bytes | ServerError]:
    """Yields each request until the socket has been idle for too long, or an error ends it."""
    inbox = _Inbox(websocket, services)
    websocket.sock.is_flooded = inbox.is_flooded
    has_been_answered = False
    while not inbox.refusal and inbox.wait(has_been_answered):
        yield inbox.take()
        has_been_answered = True
    if inbox.refusal and not inbox.is_told:
        yield inbox.take()


def _size_limit(services: Services) -> int:
    """A blocked address may send a little, since only the answer to a request is shown."""
    settings = services.settings
    try:
        addresses().refuse_if_blocked(addresses().caller(request.environ, settings), settings)
    except Forbidden:
        return min(_MAX_IF_BLOCKED, settings.max_request_bytes)
    return settings.max_request_bytes


class _Inbox:
    """What has come on a websocket and is not yet a request. It counts in the byte budget."""

    def __init__(self, websocket: Server, services: Services) -> None:
        self.refusal: ServerError | None = None
        self.is_told = False
        self._websocket = websocket
        self._services = services
        self._limit = _size_limit(services)
        self._reservation = reservation_of(request.environ)

    def is_flooded(self) -> bool:
        unread = self._websocket.input_buffer
        size = self._websocket.incoming_message_len + sum(map(len, unread))
        if size > self._limit or len(unread) > _MAX_UNREAD_FRAMES:
            self.refusal = self.refusal or too_large(self._limit)
        if not self.refusal:
            try:
                self._reservation.reserve(size := self._memory(), size)
            except ServerError as error:
                self.refusal = error.with_traceback(None)
        if self.refusal:  # at once: a single compressed read can have become 16 MiB
            _drop_unread(self._websocket)
            self._reservation.resize(0)
            self._websocket.event.set()
        return bool(self.refusal)

    def _memory(self) -> int:
        """A whole message is text, which may take four bytes a character."""
        websocket = self._websocket
        whole = sum(map(sys.getsizeof, websocket.input_buffer))
        return int(websocket.incoming_message_len + whole)

    def wait(self, has_been_answered: bool) -> bool:
        """Sleeps until a frame comes, since thousands of polling sockets would keep the process
        busy."""
        services, websocket, news = self._services, self._websocket, self._websocket.event
        deadline = time.monotonic() + services.settings.websocket_idle_timeout
        services.connections.note_idle(has_been_answered)
        websocket.sock.on_close(news.set)
        with services.jobs.waking_on_close(news.set):
            while not self.refusal:
                if services.jobs.closed or (left := deadline - time.monotonic()) <= 0:
                    return False
                if websocket.input_buffer or not websocket.connected:
                    break
                news.clear()
                news.wait(left)
        services.connections.note_busy()
        return True

    def take(self) -> bytes | ServerError:
        frame: str | bytes = b"" if self.refusal else self._websocket.receive()
        content = frame.encode() if isinstance(frame, str) else frame
        self._reservation.resize(self._memory())
        if len(content) > self._limit:
            self.refusal = too_large(self._limit)
        self.is_told = bool(self.refusal)
        return self.refusal or content


def close(websocket: Server) -> None:
    with contextlib.suppress(ConnectionClosed, OSError):
        websocket.close()
    # Closing before the client has answered could reset the connection and lose our last frames.
    websocket.thread.join(_CLOSE_SECONDS)
    websocket.sock.shutdown()
    websocket.thread.join()
    _drop_unread(websocket)  # the library's objects form cycles, which only the collector frees


def _drop_unread(websocket: Server) -> None:
    websocket.incoming_message, websocket.incoming_message_len = None, 0
    websocket.input_buffer.clear()
