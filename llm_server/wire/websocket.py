"""Opens a websocket, to an engine or from a lender to the server."""

from urllib.parse import SplitResult

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from llm_server.wire.connect import dial, host_header
from llm_server.wire.failures import ConnectError


class HandshakeRefused(ConnectError):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__("has no websocket")
        self.status, self.body = status, body


def open_websocket(
    url: SplitResult, timeout: float, max_size: int, headers: dict[str, str]
) -> ClientConnection:
    """It is read only as fast as its messages are taken. Raises Unreachable."""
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
