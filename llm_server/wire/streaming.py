"""One kept-alive connection on which generations are streamed.

Through requests, building the request, parsing the headers and reading chunk by chunk took a third
of the server's CPU.
"""

import contextlib
import os
import socket
import ssl
import zlib
from collections.abc import Iterator
from urllib.parse import SplitResult

import gevent

from llm_server.errors import BackendError
from llm_server.util.deadlines import give_up_after, readable, yield_to_loop
from llm_server.wire.connect import dial
from llm_server.wire.failures import RemoteDisconnected
from llm_server.wire.pacing import Pace
from llm_server.wire.response_parser import ResponseParser

_READ_BYTES = 1 << 16
_RARE_SECONDS, _RARE_BYTES = 0.5, 1 << 15  # between the reads of a reply that nobody watches


class StreamingConnection:
    def __init__(self, url: SplitResult, connect_timeout: float) -> None:
        self.answer = ResponseParser()
        self._socket = dial(url, connect_timeout)
        self._is_encrypted = isinstance(self._socket, ssl.SSLSocket)
        self._hub = gevent.get_hub()
        self._readable = readable(self._socket.fileno())

    @property
    def is_reusable(self) -> bool:
        return self.answer.is_whole and self.answer.keeps_alive

    def exchange(self, request: bytes, pace: Pace) -> tuple[int, Iterator[bytes]]:
        """Sends a whole request. Returns the status, and the body as it arrives."""
        answer = self.answer
        answer.expect_answer()
        try:
            self._socket.sendall(request)
            received = self._receive()
        except (OSError, BackendError):
            raise RemoteDisconnected from None
        if not received:
            raise RemoteDisconnected
        first = answer.feed(received)
        while not answer.status:
            if not (received := self._receive()):
                raise _broken_off()
            first = answer.feed(received)
        body = self._body(first, pace)
        is_packed = answer.headers.get(b"content-encoding", b"").lower() in (b"gzip", b"deflate")
        return answer.status, _unpacked(body) if is_packed else body

    def _body(self, received: bytes, pace: Pace) -> Iterator[bytes]:
        answer = self.answer
        yield received
        may_sleep = pace.needs_only_end and not (answer.keeps_alive or self._is_encrypted)
        while not answer.is_whole:
            if may_sleep and pace.is_flowing:
                yield from self._read_rest_in_batches()
                return
            is_behind = len(received) >= _READ_BYTES
            received = (
                self._receive() if is_behind or not pace.delay_read() else self._read_available()
            )
            if not received:
                return self._check_ending()
            yield answer.feed(received)

    def _read_rest_in_batches(self) -> Iterator[bytes]:
        """The kernel wakes us only for many bytes, or when the engine closes the connection."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _RARE_BYTES)
        while not self.answer.is_whole:
            with give_up_after(_RARE_SECONDS):
                self._hub.wait(self._readable)
            try:
                received = os.read(self._socket.fileno(), _READ_BYTES)
            except BlockingIOError:
                continue
            except OSError:
                raise _broken_off() from None
            if not received:
                return self._check_ending()
            yield self.answer.feed(received)

    def _check_ending(self) -> None:
        if not self.answer.ends_by_closing:
            raise _broken_off()

    def _receive(self) -> bytes:
        # Waiting first saves a read that would fail, and lets others run beside a fast engine.
        if not (self._is_encrypted and self._socket.pending()):  # type: ignore[attr-defined]
            self._hub.wait(self._readable)
        return self._read()

    def _read_available(self) -> bytes:
        """Reads all that has come. TLS gives only one record to a read."""
        received = self._read()
        if self._is_encrypted:
            self._socket.settimeout(0)
            with contextlib.suppress(OSError):
                while len(received) < _READ_BYTES and (more := self._socket.recv(_READ_BYTES)):
                    received += more
            self._socket.settimeout(None)
        return received

    def _read(self) -> bytes:
        try:
            return self._socket.recv(_READ_BYTES)
        except OSError:
            raise _broken_off() from None

    def close(self) -> None:
        self._readable.close()
        self._socket.close()


def _unpacked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Inflates a little at a time, since a few bytes can stand for a great many."""
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
    try:
        for chunk in chunks:
            yield unpacker.decompress(chunk, _READ_BYTES)
            while unpacker.unconsumed_tail:
                yield_to_loop()
                yield unpacker.decompress(unpacker.unconsumed_tail, _READ_BYTES)
        yield unpacker.flush()
    except zlib.error:
        raise BackendError("sent a badly compressed answer") from None


def _broken_off() -> BackendError:
    return BackendError("broke off its answer")
