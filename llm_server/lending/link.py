"""A lender's websocket to the server. It is read only as fast as its frames are taken."""

import contextlib
from collections.abc import Iterator
from urllib.parse import SplitResult

import gevent
import orjson
from gevent.lock import Semaphore
from wsproto import ConnectionType, WSConnection, events
from wsproto.utilities import ProtocolError

from llm_server.deadlines import let_others_run
from llm_server.errors import MALFORMED, BackendError
from llm_server.generation import Json
from llm_server.lending.protocol import LARGEST_REQUEST, SILENCE_SECONDS
from llm_server.wire.dialling import dial, host_header
from llm_server.wire.failures import Unreachable

_CONNECT_SECONDS = 10
_READ_BYTES = 1 << 16
_LONGEST_REFUSAL = 4096


class Refused(Exception):
    """`reason` is None if the answer is not in our server's words, but perhaps a proxy's."""

    def __init__(self, status: int, body: bytes) -> None:
        self.status = status
        self.reason: str | None = None
        with contextlib.suppress(*MALFORMED):
            self.reason = str(orjson.loads(body)["error"]["message"])


class Link:
    def __init__(self, url: SplitResult, key: str) -> None:
        """Raises Refused, or a BackendError if there is no answer."""
        self._socket = dial(url, _CONNECT_SECONDS)
        self._socket.settimeout(SILENCE_SECONDS)
        self._protocol = WSConnection(ConnectionType.CLIENT)
        self._sending = Semaphore()
        self._events = self._read()
        try:
            with gevent.Timeout(_CONNECT_SECONDS, BackendError("does not answer")):
                self._shake_hands(url, key)
        except BaseException:
            self.close()
            raise

    def send(self, frame: Json) -> None:
        """One that cannot be sent is followed by the end of `frames`."""
        self._send(events.BytesMessage(orjson.dumps(frame)))

    def frames(self) -> Iterator[bytes]:
        """Until the server closes, falls silent or sends too much at once."""
        message = bytearray()
        for event in self._events:
            if isinstance(event, events.Ping):
                self._send(event.response())
            elif isinstance(event, events.Message):
                message += event.data.encode() if isinstance(event.data, str) else event.data
                if len(message) > 2 * LARGEST_REQUEST:
                    return
                if event.message_finished:
                    yield bytes(message)
                    message.clear()
            elif isinstance(event, events.CloseConnection):
                return

    def say_goodbye(self) -> None:
        """The server closes in answer. To close first could lose the last frames."""
        self._send(events.CloseConnection(1000))

    def close(self) -> None:
        self._socket.close()

    def _shake_hands(self, url: SplitResult, key: str) -> None:
        headers = [(b"Authorization", f"Bearer {key}".encode()), (b"User-Agent", b"llm-server")]
        self._send(events.Request(host_header(url), url.path, extra_headers=headers))
        answer = next(self._events, None)
        if isinstance(answer, events.RejectConnection):
            raise Refused(answer.status_code, self._body() if answer.has_body else b"")
        if not isinstance(answer, events.AcceptConnection):
            raise Unreachable("does not answer")

    def _body(self) -> bytes:
        body = b""
        while isinstance(piece := next(self._events, None), events.RejectData):
            body += piece.data
            if piece.body_finished or len(body) > _LONGEST_REFUSAL:
                break
        return body

    def _read(self) -> Iterator[events.Event]:
        with contextlib.suppress(OSError, ProtocolError):
            while data := self._socket.recv(_READ_BYTES):
                self._protocol.receive_data(data)
                yield from self._protocol.events()
                let_others_run()

    def _send(self, event: events.Event) -> None:
        # Apart from the caller, which may be cancelled: nothing can follow half a frame.
        gevent.spawn(self._write, event).join()

    def _write(self, event: events.Event) -> None:
        with self._sending:
            try:
                with contextlib.suppress(ProtocolError):  # it is closing
                    self._socket.sendall(self._protocol.send(event))
            except OSError:
                self.close()
