"""An engine's HTTP answers, parsed by httptools as their bytes arrive."""

import httptools

from llm_server.errors import BackendError

_MAX_FRAMING_BYTES = 1 << 16  # of headers, trailers and the like with no body in between


class ResponseParser:
    """Serves one connection. Its fields describe the answer that is being read."""

    def __init__(self) -> None:
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(  # dangerous only to a proxy that passes bytes on
            lenient_chunked_length=True, lenient_spaces_after_chunk_size=True
        )
        self.expect_answer()

    def expect_answer(self) -> None:
        self.status = 0  # until the head is whole
        self.headers: dict[bytes, bytes] = {}
        self.is_whole = False
        self.keeps_alive = False
        self._framing_bytes = 0

    @property
    def ends_by_closing(self) -> bool:
        return self.headers.keys().isdisjoint((b"content-length", b"transfer-encoding"))

    def feed(self, data: bytes) -> bytes:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.keeps_alive = False
            if not self.is_whole:
                raise self._garbled() from None
        if self._body:
            body = b"".join(self._body)
            self._body.clear()
            self._framing_bytes = 0
            return body
        self._framing_bytes += len(data)
        if self._framing_bytes > _MAX_FRAMING_BYTES:
            raise self._garbled()
        return b""

    def _garbled(self) -> BackendError:
        what = "a badly chunked answer" if self.status else "something other than HTTP"
        return BackendError(f"sent {what}")

    # The parser calls these.

    def on_message_begin(self) -> None:
        if self.is_whole:
            raise ValueError("a second answer to one request")
        self.headers = {}

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # the rest only announce the answer
            self.status, self.keeps_alive = status, self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.is_whole = bool(self.status)
