"""One kept-alive connection on which generations are streamed.

Through requests, building the request, parsing the headers and reading chunk by chunk took a third
of the server's CPU.
"""

import ssl
import zlib
from collections.abc import Iterator
from urllib.parse import SplitResult

import gevent

from llm_server.deadlines import let_others_run, readable
from llm_server.errors import BackendError
from llm_server.wire.answers import AnswerParser
from llm_server.wire.dialling import Dial, dial
from llm_server.wire.failures import Unanswered

_READ_BYTES = 1 << 16


class StreamingConnection:
    def __init__(self, url: SplitResult, connect_timeout: float, dial: Dial = dial) -> None:
        self.answer = AnswerParser()
        self._socket = dial(url, connect_timeout)
        self._is_encrypted = isinstance(self._socket, ssl.SSLSocket)
        self._hub = gevent.get_hub()
        self._readable = readable(self._socket.fileno())

    @property
    def is_reusable(self) -> bool:
        return self.answer.is_whole and self.answer.keeps_alive

    def exchange(self, request: bytes) -> tuple[int, Iterator[bytes]]:
        """Send a whole request. Returns the status, and the body as it arrives."""
        answer = self.answer
        answer.expect_answer()
        try:
            self._socket.sendall(request)
            received = self._receive()
        except (OSError, BackendError):
            raise Unanswered from None
        if not received:
            raise Unanswered
        first = answer.feed(received)
        while not answer.status:
            if not (received := self._receive()):
                raise _broken_off()
            first = answer.feed(received)
        body = self._body(first)
        is_packed = answer.headers.get(b"content-encoding", b"").lower() in (b"gzip", b"deflate")
        return answer.status, _unpacked(body) if is_packed else body

    def _body(self, first: bytes) -> Iterator[bytes]:
        answer = self.answer
        yield first
        while not answer.is_whole:
            if received := self._receive():
                yield answer.feed(received)
            elif answer.ends_by_closing:
                return
            else:
                raise _broken_off()

    def _receive(self) -> bytes:
        # Waiting first saves a read that would fail, and lets others run beside a fast engine.
        if not (self._is_encrypted and self._socket.pending()):  # type: ignore[attr-defined]
            self._hub.wait(self._readable)
        try:
            return self._socket.recv(_READ_BYTES)
        except OSError:
            raise _broken_off() from None

    def close(self) -> None:
        self._readable.close()
        self._socket.close()


def _unpacked(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """A little at a time, since a few bytes can stand for a great many."""
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
    try:
        for chunk in chunks:
            yield unpacker.decompress(chunk, _READ_BYTES)
            while unpacker.unconsumed_tail:
                let_others_run()
                yield unpacker.decompress(unpacker.unconsumed_tail, _READ_BYTES)
        yield unpacker.flush()
    except zlib.error:
        raise BackendError("sent a badly compressed answer") from None


def _broken_off() -> BackendError:
    return BackendError("broke off its answer")
