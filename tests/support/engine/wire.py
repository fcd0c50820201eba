"""Just enough of an HTTP/1.1 server, with the control over sockets that faults need."""

import contextlib
import json
import select
import socket
import struct
import threading
import time
from dataclasses import dataclass, field
from http.client import responses
from urllib.parse import parse_qsl

from tests.support.ports import HOST

IDLE_SECONDS = 5  # as long as the real engines keep a connection


class CallerLeft(ConnectionError):
    """The other side closed the connection."""


class HangUp(Exception):
    """Raised to close the connection with no further byte."""


@dataclass
class Request:
    method: str
    path: str
    headers: dict  # names in lower case
    raw: bytes = field(repr=False)
    connection_id: int
    time: float = field(default_factory=time.monotonic)
    status: int | None = None  # of our answer

    @property
    def route(self):
        """The path without its query."""
        return self.path.partition("?")[0]

    @property
    def query(self):
        return dict(parse_qsl(self.path.partition("?")[2]))

    @property
    def body(self):
        """The parsed JSON, or None if there is none."""
        try:
            return json.loads(self.raw)
        except ValueError:
            return None


def to_json(value):
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


class Connection:
    def __init__(self, sock, id_):
        self.id = id_
        self.local_port = sock.getsockname()[1]
        self.request = None
        self.stream_type = "text/event-stream"
        self.is_http_10 = False  # then a stream has no chunks, and ends with the connection
        self._socket = sock
        self._reader = sock.makefile("rb")
        self._streaming = False

    def wait_readable(self, seconds):
        poll = select.poll()  # select() fails on high descriptors
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def peek(self):
        """The next unread byte; b"" if the caller has closed, None if it is just quiet."""
        try:
            return self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        except OSError:
            return b""

    def caller_left(self):
        return self.peek() == b""

    def read(self, size):
        data = self._reader.read(size)
        if len(data) < size:
            raise CallerLeft
        return data

    def read_request(self):
        start_line = self._reader.readline().decode("latin-1").split()
        if len(start_line) != 3:
            raise CallerLeft
        headers = {}
        while line := self._reader.readline().strip():
            name, _, value = line.decode("latin-1").partition(":")
            headers[name.lower()] = value.strip()
        raw = self.read(int(headers.get("content-length", 0)))
        self.request = Request(start_line[0], start_line[1], headers, raw, self.id)
        return self.request

    def write(self, data):
        self._socket.sendall(data)

    def respond(self, status, body, headers=None):
        """Send a whole response: a string as plain text, anything else as JSON."""
        is_text = isinstance(body, str)
        data = body.encode() if is_text else to_json(body)
        content_type = "text/plain; charset=utf-8" if is_text else "application/json"
        headers = {"Content-Type": content_type, "Content-Length": len(data), **(headers or {})}
        self.write(self.head(status, headers) + data)

    def head(self, status, headers):
        self.request.status = status
        version = "1.0" if self.is_http_10 else "1.1"
        lines = [f"HTTP/{version} {status} {responses.get(status, 'Unknown')}"]
        if self.request.headers.get("connection", "").lower() == "close":
            headers = headers | {"Connection": "close"}
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return "\r\n".join([*lines, "", ""]).encode()

    @property
    def is_streaming(self):
        return self._streaming

    def start_stream(self):
        if not self._streaming:
            self._streaming = True
            framing = {"Transfer-Encoding": "chunked"}
            if self.is_http_10:
                framing = {"Connection": "keep-alive"}  # as KoboldCpp says, before it closes
            self.write(self.head(200, {"Content-Type": self.stream_type} | framing))

    def send_chunk(self, data):
        self.start_stream()
        self.write(data if self.is_http_10 else b"%x\r\n%b\r\n" % (len(data), data))

    def end_stream(self):
        self.start_stream()
        self._streaming = False
        if self.is_http_10:
            raise HangUp
        self.write(b"0\r\n\r\n")

    def reset(self):
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        raise HangUp

    def interrupt(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._reader.close()
        self._socket.close()


class Listener:
    """Calls `handle(connection)` whenever a request begins to arrive; a thread a connection."""

    def __init__(self, port, handle):
        self._handle = handle
        self._socket = socket.create_server((HOST, port), backlog=4096)
        self._connections = set()
        self._stopping = False
        self._address = (HOST, port)
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def stop(self):
        self._stopping = True
        socket.create_connection(self._address).close()  # wakes accept() on every platform
        self._acceptor.join()
        self._socket.close()
        for connection in list(self._connections):
            connection.interrupt()

    def _accept(self):
        while True:
            try:
                sock, (_, caller_port) = self._socket.accept()
            except ConnectionAbortedError:
                continue
            if self._stopping:
                sock.close()
                return
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection = Connection(sock, caller_port)
            self._connections.add(connection)
            threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection):
        try:
            with contextlib.suppress(OSError, HangUp):
                while connection.wait_readable(IDLE_SECONDS) and not connection.caller_left():
                    self._handle(connection)
                    asked = connection.request.headers.get("connection", "").lower()
                    if asked == "close" or connection.is_http_10:
                        break
        finally:
            self._connections.discard(connection)
            connection.close()
