"""One kept-alive connection on which generations are streamed.

urllib3 opens it, TLS included, but the bytes are handled here. Through requests, building the
request, parsing the headers and reading chunk by chunk took a third of the server's CPU.
"""

import os
import re
import socket
import ssl
from collections.abc import Callable, Iterator
from urllib.parse import SplitResult

import gevent
import urllib3
from requests.utils import DEFAULT_CA_BUNDLE_PATH
from urllib3.connection import HTTPConnection, HTTPSConnection

from llm_server.errors import BackendError
from llm_server.wire.failures import Unreachable

_READ_BYTES = 1 << 16
_READABLE = 1
_LONGEST_CHUNK_HEADER = 1024
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})")
_LENGTH = re.compile(rb"\ncontent-length:\s*(\d{1,15})\s")
_CHUNKED = re.compile(rb"\ntransfer-encoding:\s*chunked")
_CHUNK_SIZE = re.compile(rb"(?:\r\n)?([0-9a-fA-F]{1,8})(?:[ ;][^\r\n]*)?\r\n")


class Unanswered(BackendError):
    def __init__(self) -> None:
        super().__init__("closed the connection without answering")


class StreamingConnection:
    def __init__(self, url: SplitResult, connect_timeout: float) -> None:
        self._socket = _open(url, connect_timeout)
        self._hub = gevent.get_hub()
        self._readable = self._hub.loop.io(self._socket.fileno(), _READABLE)
        self.is_reusable = False

    def exchange(self, request: bytes) -> tuple[int, Iterator[bytes]]:
        """Send a whole request. Returns the status, and the body as it arrives."""
        self.is_reusable = False
        try:
            self._socket.sendall(request)
            received = self._receive()
        except (OSError, BackendError):
            raise Unanswered from None
        if not received:
            raise Unanswered
        while b"\r\n\r\n" not in received:
            if len(received) > _READ_BYTES:
                raise BackendError("sent something other than HTTP")
            received += self._receive_more()
        head, _, rest = received.partition(b"\r\n\r\n")
        if not (status := _STATUS.match(head)):
            raise BackendError("sent something other than HTTP")
        return int(status[1]), self._body(head.lower() + b"\r\n", rest)

    def _body(self, head: bytes, first: bytes) -> Iterator[bytes]:
        if _CHUNKED.search(head):
            yield from dechunked(first, self._receive_more)
        elif length := _LENGTH.search(head):
            left = int(length[1]) - len(first)
            yield first
            while left > 0:
                yield (more := self._receive_more())
                left -= len(more)
        else:
            yield first
            yield from iter(self._receive, b"")
            return
        self.is_reusable = head.startswith(b"http/1.1") and b"\nconnection: close" not in head

    def _receive(self) -> bytes:
        # Waiting first saves a read that would fail, and lets others run beside a fast engine.
        if not (isinstance(self._socket, ssl.SSLSocket) and self._socket.pending()):
            self._hub.wait(self._readable)
        try:
            return self._socket.recv(_READ_BYTES)
        except OSError:
            raise BackendError("broke off its answer") from None

    def _receive_more(self) -> bytes:
        if data := self._receive():
            return data
        raise BackendError("broke off its answer")

    def close(self) -> None:
        self._readable.close()
        self._socket.close()


def dechunked(data: bytes, receive: Callable[[], bytes]) -> Iterator[bytes]:
    """Undo HTTP's chunked encoding. Chunks that arrived together come out together."""
    left = 0  # of the current chunk
    while True:
        parts, at = [data[:left]], min(left, len(data))
        left -= at
        while not left and (header := _CHUNK_SIZE.match(data, at)):
            start, size = header.end(), int(header[1], 16)
            if not size:
                yield b"".join(parts)
                data = data[start - 2 :]
                while b"\r\n\r\n" not in data:  # past any trailers
                    data = data[-3:] + receive()
                return
            parts.append(data[start : start + size])
            at = min(start + size, len(data))
            left = start + size - at
        yield b"".join(parts)
        data = data[at:]
        if len(data) > _LONGEST_CHUNK_HEADER:
            raise BackendError("sent a badly chunked answer")
        data += receive()


def _open(url: SplitResult, timeout: float) -> socket.socket:
    host = url.hostname or ""
    if url.scheme == "https":
        opener: HTTPConnection = HTTPSConnection(
            host, url.port, timeout=timeout, ca_certs=ca_bundle()
        )
    else:
        opener = HTTPConnection(host, url.port, timeout=timeout)
    try:
        opener.connect()
    except (OSError, urllib3.exceptions.HTTPError) as error:
        raise Unreachable("cannot be reached", type(error).__name__) from None
    opened: socket.socket = opener.sock
    opened.settimeout(None)
    return opened


def ca_bundle() -> str:
    return os.environ.get("REQUESTS_CA_BUNDLE") or DEFAULT_CA_BUNDLE_PATH
