"""A lender's websocket to the server."""

import contextlib
import socket
from collections.abc import Iterator
from urllib.parse import SplitResult

import gevent
import orjson
from websockets.exceptions import ConnectionClosed

from llm_server.generation import Json
from llm_server.lending.protocol import MAX_REQUEST_BYTES, SILENCE_SECONDS
from llm_server.util.deadlines import yield_to_loop
from llm_server.wire.websocket import open_websocket

_CONNECT_SECONDS = 10


class Link:
    def __init__(self, url: SplitResult, key: str) -> None:
        """Raises HandshakeRefused, or another BackendError if there is no answer."""
        headers = {"Authorization": f"Bearer {key}"}
        self._websocket = open_websocket(url, _CONNECT_SECONDS, 2 * MAX_REQUEST_BYTES, headers)

    def send(self, frame: Json) -> None:
        # It is sent apart from the caller, which may be cancelled: nothing can follow half a frame.
        gevent.spawn(self._send, orjson.dumps(frame)).join()

    def _send(self, frame: bytes) -> None:
        with contextlib.suppress(ConnectionClosed):  # then `frames` ends
            self._websocket.send(frame)

    def frames(self) -> Iterator[str | bytes]:
        """Yields until the server closes, falls silent or sends too much at once."""
        with contextlib.suppress(ConnectionClosed, TimeoutError):
            while True:
                yield self._websocket.recv(SILENCE_SECONDS)
                yield_to_loop()

    def say_goodbye(self) -> None:
        """Waits for the server to close in answer, so that our last frames are not lost."""
        self._websocket.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._websocket.socket.shutdown(socket.SHUT_RDWR)
        self._websocket.close()
