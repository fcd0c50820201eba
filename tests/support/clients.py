"""One way to run a generation on each API, so that a test can be parametrized over them."""

import contextlib
import http.client
import json
import socket
import time
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.waiting import background, in_parallel, wait_until

__all__ = [
    "APIS",
    "BLOCKING_APIS",
    "OPENAI_APIS",
    "SSE_APIS",
    "STREAMING_APIS",
    "Result",
    "background",
    "begin",
    "caller_headers",
    "generate",
    "in_parallel",
    "row_of",
    "wait_until",
]

PATHS = {
    "kobold": "/api/v1/generate",
    "kobold-sse": "/api/extra/generate/stream",
    "websocket": "/api/v1/stream",
    "chat": "/openai/v1/chat/completions",
    "chat-stream": "/openai/v1/chat/completions",
    "completions": "/openai/v1/completions",
    "completions-stream": "/openai/v1/completions",
}
APIS = tuple(PATHS)
BLOCKING_APIS = ("kobold", "chat", "completions")
SSE_APIS = ("kobold-sse", "chat-stream", "completions-stream")
STREAMING_APIS = (*SSE_APIS, "websocket")
OPENAI_APIS = ("chat", "chat-stream", "completions", "completions-stream")


@dataclass
class Result:
    """Kobold's stream and the websocket have no error event: their errors arrive in `text`."""

    status: int | None = None  # 101 for an accepted websocket
    pieces: list = field(default_factory=list)  # of the first choice; none is empty
    error: str | None = None
    finish_reason: str | None = None
    usage: dict | None = None
    complete: bool = False  # the reply ended the way its protocol says
    comments: list = field(default_factory=list)  # SSE comments; "" for an empty websocket frame
    headers: object = field(default=None, repr=False)  # names in any case
    events: list = field(default_factory=list, repr=False)  # every JSON body, event or frame
    times: list = field(default_factory=list, repr=False)  # when each piece was read

    @property
    def text(self):
        return "".join(self.pieces)

    @property
    def body(self):
        return self.events[-1]

    @property
    def shown(self):
        """All that the user could see: the text, then the error."""
        return self.text + (self.error or "")


def generate(server, api="kobold", prompt="Hello", **options):
    """Run a generation to its end. Takes the arguments of `begin`."""
    return begin(server, api, prompt, **options).finish()


def begin(
    server,
    api="kobold",
    prompt="Hello",
    *,
    max_tokens=5,
    stop=None,
    ip=None,
    key=None,
    headers=None,
    prefix=None,
    path=None,
    timeout=30.0,
    **fields,
):
    """Send a request and return its `Call` at once. `server` may be a URL.

    `prefix` replaces the path's `/api` or `/openai`. Other keywords are fields of the body.
    """
    if path is None:
        path = PATHS[api] if prefix is None else f"{prefix}/{PATHS[api].split('/', 2)[2]}"
    body = _body(api, prompt, max_tokens, stop) | fields
    address = urlsplit(getattr(server, "url", server)).netloc
    kind = WebSocketCall if api == "websocket" else HttpCall
    return kind(api, address, path, body, caller_headers(ip, key, headers), timeout)


@contextlib.contextmanager
def others_running(server, engine, count):
    """Keeps that many streams open, each from an address of its own."""
    gate = engine.hold(after=1, when="in the background")
    with contextlib.ExitStack() as calls:
        for number in range(count):
            options = {"ip": f"10.9.0.{number}"}
            calls.enter_context(begin(server, "chat-stream", "in the background", **options))
        gate.wait(count)
        yield
    server.wait_idle()


def row_of(server, result):
    """Wait for the request's row in `prompts`."""
    request_id = result.headers.get("X-Request-Id") or result.body["request_id"]
    query = f"SELECT * FROM prompts WHERE request_id = '{request_id}'"
    return wait_until(lambda: server.sql(query), what=query, interval=0.05)[0]


def caller_headers(ip=None, key=None, headers=None):
    named = {"X-Forwarded-For": ip, "Authorization": key and f"Bearer {key}"}
    return {name: value for name, value in named.items() if value} | (headers or {})


def _body(api, prompt, max_tokens, stop):
    """The request in the field names that this API's clients use."""
    if api.startswith("kobold"):
        body = {"prompt": prompt, "max_length": max_tokens, "stop_sequence": stop}
    elif api == "websocket":
        body = {"prompt": prompt, "max_new_tokens": max_tokens, "stopping_strings": stop}
    else:
        body = {"max_tokens": max_tokens, "stop": stop, "stream": api in SSE_APIS or None}
        if api.startswith("chat"):
            body["messages"] = [{"role": "user", "content": prompt}]
        else:
            body["prompt"] = prompt
    return {name: value for name, value in body.items() if value is not None}


class Call:
    """A request in flight. It reads only when asked to; `result` is what it has read."""

    def __init__(self, api):
        self.api = api
        self.result = Result()
        self._progress = self._receive()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.drop()

    def read(self, count=1):
        """The next `count` pieces of text, joined; fewer if the reply ends first."""
        return "".join(self._read_more(self.result.pieces, count))

    def read_comment(self):
        """The next keep-alive, or None if the reply ends first."""
        return next(iter(self._read_more(self.result.comments, 1)), None)

    def finish(self):
        try:
            for _ in self._progress:
                pass
        finally:
            self.drop()
        return self.result

    def drop(self):
        """Leave, as a client does when its user presses Stop."""
        raise NotImplementedError

    def _receive(self):
        """Fill in `result`, yielding after each event."""
        raise NotImplementedError

    def _read_more(self, items, count):
        start = len(items)
        for _ in self._progress:
            if len(items) >= start + count:
                break
        return items[start:]

    def _take(self, event):
        result = self.result
        result.events.append(event)
        choices = [choice for choice in event.get("choices", []) if choice["index"] == 0]
        source = next(iter(choices or event.get("results") or [event]))
        message = source.get("delta") or source.get("message") or {}
        if text := message.get("content") or source.get("text") or source.get("token"):
            result.pieces.append(text)
            result.times.append(time.monotonic())
        result.finish_reason = source.get("finish_reason") or result.finish_reason
        result.usage = event.get("usage") or result.usage
        if problem := event.get("error") or event.get("detail"):
            is_text = isinstance(problem, str)
            result.error = problem if is_text else problem.get("message") or problem.get("msg")

    def _take_whole(self, data):
        if "json" in self.result.headers.get("Content-Type", ""):
            self._take(json.loads(data))
        else:
            self.result.error = data.decode(errors="replace")


class HttpCall(Call):
    def __init__(self, api, address, path, body, headers, timeout):
        super().__init__(api)
        self._connection = http.client.HTTPConnection(address, timeout=timeout)
        headers = {"Content-Type": "application/json"} | headers
        self._connection.request("POST", path, json.dumps(body).encode(), headers)
        self._socket = self._connection.sock
        self._response = None

    def drop(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        if self._response:
            self._response.close()
        self._connection.close()

    def _receive(self):
        try:
            response = self._response = self._connection.getresponse()
            self.result.status, self.result.headers = response.status, response.headers
            if response.headers.get_content_type() == "text/event-stream":
                yield from self._receive_events(response)
            else:
                self._take_whole(response.read())
                self.result.complete = True
        except (ConnectionError, http.client.IncompleteRead) as error:
            self.result.error = self.result.error or f"The connection broke: {error!r}"

    def _receive_events(self, response):
        pending = b""
        while data := response.read1():  # unlike readline, it tells a cut from an end
            *blocks, pending = (pending + data).split(b"\n\n")
            for block in blocks:
                self._take_block(block.decode().split("\n"))
                yield
        if self.api == "kobold-sse":
            self.result.complete = not pending

    def _take_block(self, lines):
        for line in lines:
            if line.startswith(":"):
                self.result.comments.append(line[1:].strip())
            elif line == "data: [DONE]":
                assert self.api != "kobold-sse", "KoboldAI Lite shows an error for [DONE]."
                self.result.complete = True
            elif line.startswith("data:"):
                is_named = "event: message" in lines
                assert is_named or self.api != "kobold-sse", "KoboldAI Lite needs the event line."
                self._take(json.loads(line.removeprefix("data:")))


class WebSocketCall(Call):
    def __init__(self, api, address, path, body, headers, timeout):
        super().__init__(api)
        self._timeout = timeout
        self._closing = contextlib.ExitStack()
        self.websocket = None
        try:
            self.websocket = self._closing.enter_context(
                connect(
                    f"ws://{address}{path}",
                    additional_headers=headers,
                    proxy=None,
                    open_timeout=timeout,
                    close_timeout=0.5,
                    ping_interval=None,
                    max_size=None,
                    max_queue=None,
                )
            )
        except InvalidStatus as refusal:
            response = refusal.response
        else:
            response = self.websocket.response
            with contextlib.suppress(ConnectionClosed):  # reading reports it
                self.websocket.send(json.dumps(body))
        self.result.status, self.result.headers = response.status_code, response.headers
        if self.websocket is None:
            self._take_whole(response.body)

    def read_to_end(self):
        """Unlike `finish`, it leaves the socket open."""
        for _ in self._progress:
            pass
        assert self.result.complete, self.result.error

    def drop(self):
        self._closing.close()

    def _receive(self):
        while self.websocket and not self.result.complete:
            try:
                frame = json.loads(self.websocket.recv(self._timeout))
            except ConnectionClosed as error:
                self.result.error = self.result.error or f"The connection broke: {error}"
                return
            self._take(frame)
            self.result.complete = frame["event"] == "stream_end"
            if frame["event"] == "text_stream" and not frame["text"]:
                self.result.comments.append("")
            yield
