"""requests, on connections that we dial. Not a Session, which would follow redirects and obey
proxy variables."""

import http.client
import socket
from collections.abc import Callable
from typing import Any

import requests
import urllib3
from requests.adapters import HTTPAdapter
from urllib3.connection import HTTPConnection

from llm_server.wire.failures import Unanswered

_KEPT_CONNECTIONS = 64


class _Response(http.client.HTTPResponse):
    def _read_status(self) -> tuple[str, int, str]:
        """Of the answers that only announce the real one, http.client skips only a 100."""
        version, status, reason = super()._read_status()  # type: ignore[misc]
        return version, 100 if 102 <= status < 200 else status, reason


class _Connection(HTTPConnection):
    response_class = _Response

    def __init__(self, *, open_socket: Callable[[], socket.socket], **options: Any) -> None:
        super().__init__(**options)
        self._open_socket = open_socket

    def connect(self) -> None:
        self.sock = self._open_socket()


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class Calls(HTTPAdapter):
    def __init__(self, open_socket: Callable[[], socket.socket]) -> None:
        super().__init__()
        self._open_socket = open_socket
        self._pool = self._new_pool()

    def ask(self, request: requests.PreparedRequest) -> requests.Response:
        """The body is still to be read. The request must have its own Host header."""
        try:
            return self._ask_once(request)
        except Unanswered:  # the engine may have closed an idle connection just as we took it
            self._pool = self._new_pool()
            return self._ask_once(request)

    def _ask_once(self, request: requests.PreparedRequest) -> requests.Response:
        try:
            return self.send(request, stream=True)
        except (OSError, urllib3.exceptions.HTTPError):
            raise Unanswered from None

    def _new_pool(self) -> _Pool:
        return _Pool("engine", maxsize=_KEPT_CONNECTIONS, open_socket=self._open_socket)

    def get_connection_with_tls_context(self, *_: Any, **__: Any) -> _Pool:
        return self._pool

    def cert_verify(self, *_: Any, **__: Any) -> None:
        """Dialling has done it."""
