"""The clients' connections to this process: how many an address has, and which may be closed.

Each is known by the greenlet that serves it. Under a gunicorn of someone else's none is known.
"""

import contextlib
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

from greenlet import getcurrent, greenlet

from llm_server.accounts.addresses import is_within, parse_address
from llm_server.accounts.caller import Caller
from llm_server.config.live import LiveConfig
from llm_server.errors import TooManyRequests, Unavailable
from llm_server.resources.byte_budget import add_to
from llm_server.util import fd_limits

_YOUNG_SECONDS = 0.5  # for which a request may still be on its way
_CROWDED = 0.95
MAX_WEBSOCKETS = 2000  # Each may keep a compressor, so it takes four times what another does.
_ORDINARY_HEAD = 4 << 10
_MAX_HEAD_BYTES = 32 << 20  # beyond the ordinary, of all connections


@dataclass(slots=True)
class _Connection:
    socket: socket.socket
    network: str  # empty for a trusted proxy
    idle_since: float = 0
    has_been_answered: bool = False  # and has not begun another request
    is_closing: bool = False
    is_websocket: bool = False
    head_bytes: int = 0  # beyond the ordinary


class ClientConnections:
    def __init__(self, config: LiveConfig) -> None:
        self.most = fd_limits.for_clients()
        self.is_retiring = False  # others have taken over from this process
        self._config = config
        self._open: dict[greenlet, _Connection] = {}
        self._idle: dict[greenlet, _Connection] = {}  # the longest first
        self._by_network: Counter[str] = Counter()
        self._staying = 0  # of the open ones
        self._websockets = 0
        self._head_bytes = 0

    def __len__(self) -> int:
        return len(self._open)

    def admit(self, client: socket.socket, peer: str) -> bool:
        """Returns False if the address has too many busy connections. `forget` must follow
        anyway."""
        settings, found = self._config.settings, parse_address(peer)
        network = found[2] if found and not is_within(found[0], settings.trusted_proxies) else ""
        self._open[getcurrent()] = _Connection(client, network)
        self._by_network[network] += 1
        self._staying += 1
        self.make_room()
        self.note_idle()
        return self._has_room_for(network)

    def admit_websocket(self, caller: Caller) -> None:
        """A proxy opens one for each client, so it counts for the address that was forwarded."""
        if not (connection := self._open.get(getcurrent())) or connection.is_closing:
            return
        found = parse_address(caller.address)
        if (
            not connection.network
            and found
            and not is_within(found[0], self._config.settings.trusted_proxies)
        ):
            add_to(self._by_network, "", -1)
            add_to(self._by_network, caller.network, 1)
            connection.network = caller.network
        self._websockets += not connection.is_websocket
        connection.is_websocket = True
        if not self._has_room_for(connection.network):
            limit = self._config.settings.max_connections_per_ip
            raise TooManyRequests(
                "Your address has too many connections.", limit=limit, retry_after=5
            )
        if self._websockets > MAX_WEBSOCKETS and not self._close_one(
            lambda idle: idle.is_websocket
        ):
            raise Unavailable(
                "The server has too many websockets.", code="server_full", retry_after=5
            )

    def _has_room_for(self, network: str) -> bool:
        is_within_limit = self._by_network[network] <= self._config.settings.max_connections_per_ip
        return (
            not network or is_within_limit or self._close_one(lambda idle: idle.network == network)
        )

    def _close_one(self, among: Callable[[_Connection], bool]) -> bool:
        if idle := next(self._quiet_for(_YOUNG_SECONDS, among), None):
            self._close(idle)
        return bool(idle)

    def forget(self) -> None:
        self._idle.pop(getcurrent(), None)
        self._uncount(connection := self._open.pop(getcurrent()))
        self._head_bytes -= connection.head_bytes
        self._websockets -= connection.is_websocket

    def has_room_for_head(self, size: int) -> bool:
        """A connection's largest head counts until it closes, since gunicorn keeps the last
        request."""
        connection = self._open[getcurrent()]
        if (more := size - _ORDINARY_HEAD - connection.head_bytes) > 0:
            if self._head_bytes + more > _MAX_HEAD_BYTES:
                return False
            connection.head_bytes += more
            self._head_bytes += more
        return True

    def note_idle(self, has_been_answered: bool = False) -> None:
        if connection := self._open.get(serving := getcurrent()):
            connection.idle_since = time.monotonic()
            connection.has_been_answered = has_been_answered
            self._idle.pop(serving, None)
            self._idle[serving] = connection

    def note_busy(self) -> None:
        self._idle.pop(getcurrent(), None)

    def make_room(self) -> None:
        if (surplus := self._staying - int(self.most * _CROWDED)) > 0:
            for connection in list(islice(self._quiet_for(_YOUNG_SECONDS, bool), surplus)):
                self._close(connection)

    def close_answered(self, seconds: float) -> None:
        """Closes connections that have been silent for that long since their answer."""
        for connection in list(self._quiet_for(seconds, lambda idle: idle.has_been_answered)):
            self._close(connection)

    def _quiet_for(
        self, seconds: float, among: Callable[[_Connection], bool]
    ) -> Iterator[_Connection]:
        before = time.monotonic() - seconds
        for connection in takewhile(lambda idle: idle.idle_since <= before, self._idle.values()):
            may_close = among(connection) and not connection.is_closing
            if may_close and not fd_limits.has_unread_bytes(connection.socket.fileno()):
                yield connection

    def _close(self, connection: _Connection) -> None:
        """The connection's greenlet then reads the end, and finishes by itself."""
        self._uncount(connection)
        with contextlib.suppress(OSError, ValueError):  # it has just closed
            # Through its own object, gevent would raise in the reader, and gunicorn log that.
            twin = socket.socket(fileno=connection.socket.fileno())
            try:
                twin.shutdown(socket.SHUT_RDWR)
            finally:
                twin.detach()

    def _uncount(self, connection: _Connection) -> None:
        if not connection.is_closing:
            connection.is_closing = True
            self._staying -= 1
            add_to(self._by_network, connection.network, -1)
