"""One request over a websocket, on a socket that we have dialled."""

import contextlib
import socket
from collections.abc import Iterator
from urllib.parse import SplitResult

from wsproto import ConnectionType, WSConnection, events
from wsproto.utilities import ProtocolError

from llm_server.errors import BackendError
from llm_server.wire.dialling import host_header
from llm_server.wire.failures import Unreachable
from llm_server.wire.framing import MAX_RECORD_BYTES

_READ_BYTES = 1 << 16


def converse(opened: socket.socket, url: SplitResult, request: str) -> Iterator[str]:
    """The messages that answer `request`. They have no end: the caller knows which is the last."""
    protocol = WSConnection(ConnectionType.CLIENT)
    target = url._replace(scheme="", netloc="", path=url.path or "/").geturl()
    incoming = _events(opened, protocol, events.Request(host_header(url), target))
    if not isinstance(next(incoming, None), events.AcceptConnection):
        raise Unreachable("has no websocket")
    pieces: list[str] = []
    size = 0
    with contextlib.suppress(OSError, ProtocolError):
        opened.sendall(protocol.send(events.TextMessage(request)))
        for event in incoming:
            if isinstance(event, events.Ping):
                opened.sendall(protocol.send(event.response()))
            elif isinstance(event, events.TextMessage):
                pieces.append(event.data)
                size += len(event.data)
                if size > MAX_RECORD_BYTES:
                    raise BackendError("sent a message with no end")
                if event.message_finished:
                    yield "".join(pieces)
                    pieces, size = [], 0
            elif isinstance(event, events.CloseConnection):
                break
    raise BackendError("broke off its answer")


def _events(
    opened: socket.socket, protocol: WSConnection, handshake: events.Request
) -> Iterator[events.Event]:
    with contextlib.suppress(OSError, ProtocolError):
        opened.sendall(protocol.send(handshake))
        while data := opened.recv(_READ_BYTES):
            protocol.receive_data(data)
            yield from protocol.events()
