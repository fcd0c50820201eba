"""The base of every generating route."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar
from wsgiref.types import WSGIEnvironment

from flask import Response, request

from llm_server.cluster.model import Model
from llm_server.errors import ClientLeft, Forbidden, InvalidRequest, ServerError
from llm_server.events import Content, Event, Failed, Finished, KeepAlive, Queued, Working
from llm_server.generation import Generation, Json
from llm_server.routes.http.body import read_object
from llm_server.routes.http.callers import (
    addresses,
    authenticate,
    offered_keys,
    storable_headers,
    storable_url,
)
from llm_server.routes.http.client_socket import ClientSocket
from llm_server.routes.http.context import json_response, services
from llm_server.routes.http.paths import model_in_url
from llm_server.workers.job import Job, as_server_error

_KEEP_ALIVES = (Queued, Working)
_STREAM_HEADERS = (("Cache-Control", "no-cache"), ("X-Accel-Buffering", "no"))


class RequestHandler(ABC):
    """A subclass parses its dialect and encodes events in it. Identity, limits, queueing,
    cancelling and logging happen here and below, the same for all."""

    api: ClassVar[str]
    stream_type: ClassVar[str]  # the Content-Type of a stream
    heartbeat: ClassVar[float] = 2.0  # seconds between a stream's keep-alives
    ignores_unknown_model: ClassVar[bool] = False
    streaming = False  # `parse` may set it

    def __init__(self) -> None:
        self.services = services()
        self.settings = self.services.settings
        self.environ: WSGIEnvironment = request.environ
        self.secrets = offered_keys(self.environ)
        self.job = Job(
            self.api,
            addresses().caller(self.environ, self.settings),
            storable_url(self.environ, self.secrets),
            storable_headers(self.environ, self.secrets),
        )

    @abstractmethod
    def parse(self, body: Json) -> Generation:
        """Raises InvalidRequest."""

    @abstractmethod
    def encode_reply(self, result: Finished) -> Json:
        """The body of a blocking reply."""

    @abstractmethod
    def render_error(self, error: ServerError) -> Response:
        """The response for an error that came before anything was sent."""

    @abstractmethod
    def encode(self, event: Content) -> bytes:
        """A part of a stream; empty for an event that the dialect does not show."""

    @abstractmethod
    def encode_keep_alive(self, event: KeepAlive) -> bytes:
        """What a stream sends when it has nothing to say. Never empty."""

    def success_headers(self) -> dict[str, str]:
        return {}

    def handle(self) -> Response:
        job, client = self.job, ClientSocket(self.environ)
        self.submit()
        if not job.mailbox.is_closed:
            client.watch(self.abandon)
        # The status line waits for the first event, so that a quick failure keeps its status.
        events = job.mailbox.take()
        if isinstance(first := events[0], Failed):
            response = self.render_error(first.error)
        else:
            if isinstance(first, Finished) and not self.streaming:
                response = json_response(self.encode_reply(first))
            else:
                stream = self._stream(events, client)
                response = Response(stream, 200, _STREAM_HEADERS, content_type=self.stream_type)
            response.headers.extend(self.success_headers())
        response.headers.add("X-Request-Id", job.id)
        response.call_on_close(client.stop_watching)
        response.call_on_close(self.abandon)
        return response

    def _stream(self, events: list[Event], client: ClientSocket) -> Iterator[bytes]:
        def shortcut(events: list[Event]) -> bool:
            content = self._encode_all(events)
            return client.offer(b"%x\r\n%b\r\n" % (len(content), content))

        while True:
            yield self._encode_all(events)
            if isinstance(events[-1], Finished | Failed):
                return
            events = self.job.mailbox.take(shortcut if client.is_plain else None)
            client.sendall()

    def _encode_all(self, events: list[Event]) -> bytes:
        content = b"".join(
            [
                self.encode_keep_alive(it) if isinstance(it, _KEEP_ALIVES) else self.encode(it)
                for it in events
            ]
        )
        # Events that show nothing have still put off the next keep-alive.
        return content or self.encode_keep_alive(Working())

    def abandon(self) -> None:
        """The client is gone. If its reply is already whole, this does nothing."""
        self.job.cancel(ClientLeft())

    def submit(self) -> None:
        """Start the job. Refused or not, it will have one row and one last event."""
        try:
            self._accept()
        except Exception as problem:
            error = as_server_error(problem, self.job)
            self.services.recorder.record(self.job, error)
            self.job.mailbox.close(Failed(error))

    def read(self) -> Json:
        return read_object(self.environ, self.settings)

    def _accept(self) -> None:
        job, settings = self.job, self.settings
        addresses().refuse_if_blocked(job.caller, settings)
        try:
            job.generation = self.parse(self.read())
        finally:  # a missing key is the first thing to hear about, whatever else is wrong
            authenticate(job.caller, self.secrets, self.services, settings.auth_required)
        model = self._choose_model(job.generation.model)
        if self.streaming:
            if not settings.enable_streaming:
                raise InvalidRequest(
                    "Streaming is disabled on this server. Turn it off in your client.",
                    code="streaming_disabled",
                )
            job.heartbeat = self.heartbeat
        self.services.jobs.submit(job, model)

    def _choose_model(self, asked: str) -> Model:
        cluster, key = self.services.cluster, self.job.caller.key
        model = model_in_url(self.environ, cluster) or cluster.find(asked)
        if asked and not model and not self.ignores_unknown_model:
            raise cluster.unknown_model()
        names = key.models if key else ()
        allowed = list(filter(None, map(cluster.find, names)))
        model = model or cluster.default(allowed)
        self.job.model = model.name
        if names and model not in allowed:
            message = f"This key may not use the model {model.name}, only {', '.join(names)}."
            raise Forbidden(message, code="model_not_allowed")
        if model.kind != "chat":
            message = f"The model {model.name} cannot write text: its kind is {model.kind}."
            raise InvalidRequest(message, code="wrong_model_kind", field="model")
        return model
