"""HTTP to one engine, over kept-alive connections.

Requests are handed straight to the adapter: a Session costs 42% more CPU, follows redirects and
obeys proxy variables, none of which is wanted here. There is no read timeout either. Callers time
out on missing tokens, which keep-alive bytes would hide.
"""

import base64
import contextlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import orjson
import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.structures import CaseInsensitiveDict

from llm_server.config.schema import BackendSettings
from llm_server.generation import Json
from llm_server.llm.failures import BackendError, Unreachable, failure
from llm_server.llm.framing import MAX_RECORD_BYTES, parse

_READ_BYTES = 1 << 16
_MAX_IDLE_CONNECTIONS = 1024


class Transport:
    def __init__(self, settings: BackendSettings, connect_timeout: float) -> None:
        self.connect_timeout = connect_timeout
        self._address = settings.address
        self._adapter = HTTPAdapter(pool_connections=1, pool_maxsize=_MAX_IDLE_CONNECTIONS)
        self._idle = 0
        url = urlsplit(settings.backend_url)
        self._secrets = tuple(filter(None, (settings.api_key, url.password, url.netloc)))
        self._headers = {"Content-Type": "application/json"}
        if settings.api_key:
            self._headers["Authorization"] = f"Bearer {settings.api_key}"
        elif url.username:
            login = unquote(f"{url.username}:{url.password or ''}").encode()
            self._headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"

    def call(self, path: str, body: Json | None = None) -> Any:
        """GET, or POST `body`, and return the JSON answer: None if it is empty."""
        with self.stream(path, body) as chunks:
            content = _collect(chunks)
        return parse(content) if content.strip() else None

    @contextlib.contextmanager
    def stream(self, path: str, body: Json | None = None) -> Iterator[Iterator[bytes]]:
        """Leaving before the end closes the connection, which is what stops an engine."""
        raw = self._send(path, body)
        try:
            if raw.status != 200:
                content = _collect(self._read(raw))
                try:
                    answer = orjson.loads(content)
                except orjson.JSONDecodeError:
                    answer = content.decode(errors="replace")
                raise self.failure(raw.status, answer)
            yield self._read(raw)
        finally:
            raw.close()
            raw.release_conn()

    def failure(self, status: int, body: object) -> Exception:
        return failure(status, body, self._secrets)

    def _send(self, path: str, body: Json | None) -> urllib3.HTTPResponse:
        request = requests.PreparedRequest()
        request.method = "GET" if body is None else "POST"
        request.url = self._address + path
        request.headers = CaseInsensitiveDict(self._headers)
        if body is not None:
            request.body = orjson.dumps(body)
            request.headers["Content-Length"] = str(len(request.body))
        while True:
            reused, self._idle = self._idle > 0, max(self._idle - 1, 0)
            try:
                timeout = (self.connect_timeout, None)
                raw: urllib3.HTTPResponse = self._adapter.send(request, True, timeout).raw
                return raw
            except (OSError, urllib3.exceptions.HTTPError) as error:
                if not isinstance(error.args[0], urllib3.exceptions.ProtocolError):
                    raise Unreachable("cannot be reached", type(error).__name__) from None
                if not reused:
                    raise BackendError("closed the connection without answering") from None
                self._adapter.close()
                self._idle = 0

    def _read(self, raw: urllib3.HTTPResponse) -> Iterator[bytes]:
        try:
            if raw.chunked:
                yield from raw.read_chunked(_READ_BYTES)
            else:
                yield from iter(lambda: raw.read1(_READ_BYTES), b"")
        except (OSError, urllib3.exceptions.HTTPError):
            raise BackendError("broke off its answer") from None
        self._idle += 1


def _collect(chunks: Iterator[bytes]) -> bytes:
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > MAX_RECORD_BYTES:
            raise BackendError("sent an answer with no end")
    return bytes(content)
