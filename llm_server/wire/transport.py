"""HTTP to one engine, over kept-alive connections.

Nothing here has a read timeout. Callers time out on missing tokens, which keep-alive bytes would
hide.
"""

import base64
import contextlib
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from http.client import HTTPResponse
from importlib.metadata import version
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import orjson
import requests
from requests.adapters import HTTPAdapter
from urllib3.exceptions import ConnectTimeoutError, InvalidHeader, SSLError
from urllib3.util import Retry
from websockets.exceptions import ConnectionClosed

from llm_server.errors import BackendError
from llm_server.generation import Json
from llm_server.wire.connect import ca_bundle, drop, host_header, open_websocket
from llm_server.wire.endpoint import EngineSettings
from llm_server.wire.failures import ConnectError, RemoteDisconnected, failure
from llm_server.wire.framing import MAX_RECORD_BYTES, parse
from llm_server.wire.pacing import Pace, Pacer
from llm_server.wire.streaming import StreamingConnection

_USER_AGENT = f"llm-server/{version('llm-server')}"
_VERSION = re.compile(r"/v\d+[a-z]*\d*(/|$)")
_ABSENT = (404, 405, 501)
_KEPT_CONNECTIONS = 64
_IDLE_SECONDS = 30  # a firewall may forget an older connection without telling either end
_STALE_SECONDS = 1  # a reused connection that fails later than this had reached the engine


class _Response(HTTPResponse):
    def _read_status(self) -> tuple[str, int, str]:
        """http.client skips only 100, and would take 103 Early Hints for the answer."""
        version, status, reason = super()._read_status()  # type: ignore[misc]
        return version, 100 if status < 200 else status, reason


class _Adapter(HTTPAdapter):
    def get_connection_with_tls_context(self, *args: Any, **kwargs: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **kwargs)
        if pool.ConnectionCls.response_class is not _Response:
            pool.ConnectionCls = type("Ours", (pool.ConnectionCls,), {"response_class": _Response})
        return pool


class Transport:
    def __init__(self, settings: EngineSettings, connect_timeout: float) -> None:
        self.connect_timeout = connect_timeout
        self.pacer = Pacer()  # a server gives all its transports the same one
        self._url = urlsplit(settings.address)
        # What stands before OpenAI's routes. A URL with a version of its own likely needs nothing.
        self.api_root = "" if _VERSION.search(self._url.path) else "/v1"
        # A Session would follow redirects and obey proxy variables. The retry is for an engine that
        # closes an idle connection just as we take it.
        retry = Retry(1, connect=0, other=0, allowed_methods=None, respect_retry_after_header=False)
        self._adapter = _Adapter(pool_maxsize=_KEPT_CONNECTIONS, max_retries=retry)
        self._idle: deque[tuple[float, StreamingConnection]] = deque()
        self.max_idle = _KEPT_CONNECTIONS
        self._headers = {"Host": host_header(self._url), "Content-Type": "application/json"}
        self._headers["User-Agent"] = _USER_AGENT
        login = urlsplit(settings.backend_url)
        if settings.api_key:
            self._headers["Authorization"] = f"Bearer {settings.api_key}"
        elif login.username:
            basic = unquote(f"{login.username}:{login.password or ''}").encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(basic).decode()}"
        self._query = quote(login.query, "=&%+/:,")
        in_query = (value for _, value in parse_qsl(login.query) if len(value) >= 16)
        addresses = (self._url.netloc, self._url.hostname)
        secrets = (settings.api_key, login.password, *addresses, *in_query)
        self._secrets = tuple(filter(None, secrets))
        self._request_start = f"POST {quote(self._url.path, '/%')}".encode()
        self._request_headers = "".join(f"{k}: {v}\r\n" for k, v in self._headers.items()).encode()

    @property
    def other_root(self) -> str:
        return "" if self.api_root else "/v1"

    def call(self, path: str, body: Json | None = None) -> Any:
        content = self.read(path, body)
        return parse(content) if content.strip() else None

    def call_if_there(self, path: str, body: Json | None = None) -> Any:
        """Returns None if the engine, or a gateway before it, has no such route."""
        try:
            return self.call(path, body)
        except BackendError as error:
            if error.status not in _ABSENT:
                raise
        return None

    def read(self, path: str, body: Json | None = None) -> bytes:
        method, data = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        request = requests.Request(
            method, self._url.geturl() + self._target(path), self._headers, data=data
        )
        try:
            timeout = (self.connect_timeout, None)
            response = self._adapter.send(request.prepare(), True, timeout, verify=ca_bundle())
        except OSError as error:
            raise _connection_failure(error) from None
        try:
            with response:
                content = _collect(response.iter_content(1 << 16))
        except OSError:
            raise BackendError("broke off its answer") from None
        if response.status_code != 200:
            raise self._refusal(response.status_code, content, response.headers.get("Retry-After"))
        return content

    @contextlib.contextmanager
    def stream(self, path: str, body: Json, pace: Pace | None = None) -> Iterator[Iterator[bytes]]:
        """Posts `body`. Leaving before the end closes the connection, which stops the engine."""
        content, pace = orjson.dumps(body), pace or Pace(self.pacer)
        # With TLS, a new connection would cost more than it saves.
        is_last = pace.wants_closing and self._url.scheme == "http"
        request = b"%b%b HTTP/1.1\r\n%b%bContent-Length: %d\r\n\r\n%b" % (
            (
                self._request_start,
                self._target(path).encode(),
                self._request_headers,
                b"Connection: close\r\n" if is_last else b"",
                len(content),
                content,
            )
        )
        del content
        began = time.monotonic()
        while self._idle and self._idle[0][0] < began - _IDLE_SECONDS:
            self._idle.popleft()[1].close()
        reused = bool(self._idle)
        connection = self._idle.pop()[1] if reused else self._connect()
        self.pacer.streams += 1
        try:
            try:
                status, chunks = connection.exchange(request, pace)
            except RemoteDisconnected:
                if not reused or time.monotonic() - began > _STALE_SECONDS:
                    raise
                stale, connection = connection, self._connect()
                stale.close()
                status, chunks = connection.exchange(request, pace)
            del request  # a reply may take minutes
            if status != 200:
                retry_after = connection.answer.headers.get(b"retry-after", b"").decode("latin-1")
                raise self._refusal(status, _collect(chunks), retry_after)
            yield chunks
        finally:
            self.pacer.streams -= 1
            if connection.is_reusable and not is_last and len(self._idle) < self.max_idle:
                self._idle.append((time.monotonic(), connection))
            else:
                connection.close()

    def _target(self, path: str) -> str:
        return f"{path}{'&' if '?' in path else '?'}{self._query}" if self._query else path

    def _connect(self) -> StreamingConnection:
        return StreamingConnection(self._url, self.connect_timeout)

    @contextlib.contextmanager
    def websocket(self, url: str, body: Json) -> Iterator[Iterator[Any]]:
        """Sends `body`, and reads JSON messages. ConnectError means that nothing was sent."""
        websocket = open_websocket(urlsplit(url), self.connect_timeout, MAX_RECORD_BYTES, {})
        try:
            websocket.send(orjson.dumps(body), text=True)
            yield map(parse, iter(websocket.recv, None))
        except ConnectionClosed:
            raise BackendError("broke off its answer") from None
        finally:
            drop(websocket)

    def _refusal(self, status: int, content: bytes, retry_after: str | None) -> Exception:
        try:
            error = self.failure(status, orjson.loads(content))
        except orjson.JSONDecodeError:
            error = self.failure(status, content.decode(errors="replace"))
        if retry_after and isinstance(error, BackendError):
            with contextlib.suppress(InvalidHeader, OverflowError, ValueError):
                error.retry_after = Retry().parse_retry_after(retry_after)
        return error

    def failure(self, status: int, body: object) -> Exception:
        return failure(status, body, self._secrets)


def _connection_failure(error: OSError) -> BackendError:
    cause = getattr(error.args[0], "reason", None) if error.args else None
    if isinstance(cause, ConnectTimeoutError | SSLError):  # the first covers a refusal too
        return ConnectError("cannot be reached", type(cause).__name__)
    return RemoteDisconnected()


def _collect(chunks: Iterable[bytes]) -> bytes:
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > MAX_RECORD_BYTES:
            raise BackendError("sent an answer with no end")
    return bytes(content)
