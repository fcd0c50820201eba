"""Raw connections for tests that send a request by halves, and a worker's memory."""

import contextlib
import http.client
import json
import re
import resource
import select
import socket
from pathlib import Path

from tests.support.clients import caller_headers
from tests.support.ports import HOST

KIB, MIB = 1 << 10, 1 << 20
_MEMORY_CAP = 1536 * MIB


class Memory:
    """Of the only worker, from now on. It is also capped, so that a leak fails only its test."""

    def __init__(self, server):
        (pid,) = server.worker_pids()
        resource.prlimit(pid, resource.RLIMIT_DATA, (_MEMORY_CAP, _MEMORY_CAP))
        self._folder = Path(f"/proc/{pid}")
        self._before = self._read("VmRSS")

    @property
    def growth(self):
        return self._read("VmRSS") - self._before

    @property
    def peak(self):
        return self._read("VmHWM") - self._before

    def _read(self, name):
        return int(re.search(rf"{name}:\s*(\d+)", (self._folder / "status").read_text())[1]) * KIB


class Wire:
    """`source` is the address that it really comes from, on loopback."""

    def __init__(self, server, source=HOST):
        self.socket = socket.create_connection((HOST, server.port), 20, (source, 0))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def announce(self, size, path="/api/v1/generate", method="POST", **caller):
        """Send only the head. With no size, the body is to come in chunks."""
        framing = {"Transfer-Encoding": "chunked"} if size is None else {"Content-Length": size}
        headers = {"Host": HOST} | framing | caller_headers(**caller)
        lines = [f"{method} {path} HTTP/1.1", *(f"{k}: {v}" for k, v in headers.items())]
        return self.send("\r\n".join([*lines, "", ""]).encode())

    def post(self, body, path="/api/v1/generate", **caller):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.announce(len(content), path, **caller).send(content)

    def send(self, data):
        with contextlib.suppress(ConnectionError):  # it has been refused; `answer` says why
            self.socket.sendall(data)
        return self

    def send_chunk(self, data):
        return self.send(b"%x\r\n%b\r\n" % (len(data), data))

    @property
    def has_news(self):
        """An answer has come, or the server has closed it."""
        watch = select.poll()
        watch.register(self.socket, select.POLLIN)
        return bool(watch.poll(0))

    def answer(self):
        """The response, with its body in `text`."""
        response = http.client.HTTPResponse(self.socket)
        with response:
            response.begin()
            response.text = response.read().decode()
        return response


def story(size, **fields):
    """A Kobold request of about that many bytes."""
    return json.dumps({"prompt": "word " * (size // 5), "max_length": 2} | fields).encode()


def send_unfinished(websocket, size):
    """The first frame of a text message, under a mask of zeros."""
    websocket.socket.sendall(b"\x01\xff" + size.to_bytes(8) + bytes(4) + b" " * size)
