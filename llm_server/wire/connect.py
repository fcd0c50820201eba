"""Opens the sockets on which generations and websockets are streamed."""

import contextlib
import os
import socket
import ssl
from urllib.parse import SplitResult

import gevent
import urllib3
from requests.utils import DEFAULT_CA_BUNDLE_PATH
from urllib3.connection import HTTPConnection, HTTPSConnection
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from llm_server.wire.failures import ConnectError


def dial(url: SplitResult, timeout: float) -> socket.socket:
    """Returns a socket with no timeout, or raises ConnectError."""
    host = url.hostname or ""
    if url.scheme in ("https", "wss"):
        opener: HTTPConnection = HTTPSConnection(
            host, url.port, timeout=timeout, ca_certs=ca_bundle()
        )
    else:
        opener = HTTPConnection(host, url.port, timeout=timeout)
    try:
        opener.connect()
    except ssl.SSLError as error:
        raise ConnectError("cannot be reached", f"SSLError: {error.reason}") from None
    except (OSError, urllib3.exceptions.HTTPError) as error:
        raise ConnectError("cannot be reached", type(error).__name__) from None
    opened: socket.socket = opener.sock
    opened.settimeout(None)
    return opened


def host_header(url: SplitResult) -> str:
    return url.netloc.rpartition("@")[2].encode("idna").decode()


def ca_bundle() -> str:
    return os.environ.get("REQUESTS_CA_BUNDLE") or DEFAULT_CA_BUNDLE_PATH


class HandshakeRefused(ConnectError):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__("has no websocket")
        self.status, self.body = status, body


def open_websocket(
    url: SplitResult, timeout: float, max_size: int, headers: dict[str, str]
) -> ClientConnection:
    """The socket is read only as fast as its messages are taken. Raises ConnectError."""
    try:
        return connect(
            # The socket has TLS already, where the URL asks for that.
            url._replace(scheme="ws", netloc=host_header(url)).geturl(),
            sock=dial(url, timeout),
            additional_headers=headers,
            user_agent_header="llm-server",
            compression=None,
            open_timeout=timeout,
            close_timeout=1,
            ping_interval=None,
            max_size=max_size,
            max_queue=1,
        )
    except InvalidStatus as refusal:
        raise HandshakeRefused(refusal.response.status_code, bytes(refusal.response.body)) from None
    except (OSError, WebSocketException):
        raise ConnectError("does not answer") from None


def drop(websocket: ClientConnection) -> None:
    """Closes it without the closing handshake, for which a busy peer would keep us waiting."""
    with contextlib.suppress(OSError):
        websocket.socket.shutdown(socket.SHUT_RDWR)
    gevent.spawn(websocket.close)
