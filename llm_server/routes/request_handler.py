"""The base of every generating route."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import ClassVar
from wsgiref.types import WSGIEnvironment

from flask import Response, request

from llm_server.cluster.model import Model
from llm_server.errors import ClientLeft, InvalidRequest, ServerError, Unavailable
from llm_server.events import Content, Event, Failed, Finished, KeepAlive, Queued, Working
from llm_server.generation import Generation, Json
from llm_server.resources.byte_budget import Reservation, footprint
from llm_server.routes.http.body import read_object
from llm_server.routes.http.callers import (
    addresses,
    check_access,
    identify,
    offered_keys,
    storable_headers,
    storable_url,
    user_of,
)
from llm_server.routes.http.client_socket import ClientSocket
from llm_server.routes.http.context import error_response, json_response, services
from llm_server.routes.http.models import check_model, model_for
from llm_server.routes.http.receiving import RESERVATION, follow_large_job, is_small, standing_of
from llm_server.tasks import Task
from llm_server.text.fitting import roughly_trimmed
from llm_server.util.deadlines import give_up_after
from llm_server.workers.job import Job, as_server_error

_GLANCE_SECONDS = 0.1
_KEEP_ALIVES = (Queued, Working)
_SESSION_HEADERS = ("HTTP_X_CLAUDE_CODE_SESSION_ID", "HTTP_X_SESSION_AFFINITY", "HTTP_SESSION_ID")
_STREAM_HEADERS = (("Cache-Control", "no-cache"), ("X-Accel-Buffering", "no"))


class RequestHandler(ABC):
    """A subclass parses its dialect and encodes events in it. Identity, limits, queueing,
    cancelling and logging happen here and below, the same for all."""

    api: ClassVar[str]
    stream_type: ClassVar[str]  # the Content-Type of a stream
    heartbeat: ClassVar[float] = 2.0  # seconds between a stream's keep-alives
    ignores_unknown_model: ClassVar[bool] = False
    streaming = False  # `parse` may set it
    kept_bytes = 0  # `parse` sets it if it keeps a part of the request, to repeat in the reply

    def __init__(self) -> None:
        self.services = services()
        self.settings = self.services.settings
        self.environ: WSGIEnvironment = request.environ
        self.secrets = offered_keys(self.environ)
        self._addresses = addresses()
        self._identified_at: tuple[int, int] | None = None
        self.job = Job(
            self.api,
            self._addresses.caller(self.environ, self.settings),
            storable_url(self.environ, self.secrets),
            storable_headers(self.environ, self.secrets),
        )
        self.reservation = Reservation(
            self.services.byte_budget, self.job.caller.network, "stranger"
        )

    @abstractmethod
    def parse(self, body: Json) -> Task:
        """Raises InvalidRequest."""

    @abstractmethod
    def encode_reply(self, result: Finished) -> Json:
        """Returns the body of a blocking reply."""

    @abstractmethod
    def render_error(self, error: ServerError) -> Response:
        """Returns the response for an error that came before anything was sent."""

    @abstractmethod
    def encode(self, event: Content) -> bytes:
        """Returns a piece of the stream, which is empty for an event that the dialect does not
        show."""

    @abstractmethod
    def encode_keep_alive(self, event: KeepAlive) -> bytes:
        """Returns what a stream sends when it has nothing to say. It must not be empty."""

    @property
    def model_name(self) -> str:
        """The model's name as the reply gives it."""
        asked = "" if self.settings.openai_expose_our_model else self.job.task.model
        return asked or self.job.model

    def as_text(self, error: ServerError) -> str:
        """Words an error for clients that show nothing but the reply."""
        gap = "\n\n" if self.job.reply and self.job.reply.text else ""
        return f"{gap}[Error {error.status}: {error}]"

    def success_headers(self) -> dict[str, str]:
        return {}

    def handle(self) -> Response:
        client = ClientSocket(self.environ)
        self.environ[RESERVATION] = self.reservation
        self.submit()
        del self.environ[RESERVATION]  # it lasts as long as the reply
        if not self.job.mailbox.is_closed:
            client.watch(self.abandon)
        try:
            # The status line waits for the first event, so that a quick failure keeps its status.
            response = self._respond(self.job.mailbox.take(), client)
        except Exception as problem:
            self.job.cancel(error := as_server_error(problem, self.job))
            response = error_response(error)
        response.headers.add("X-Request-Id", self.job.id)
        response.call_on_close(client.stop_watching)
        response.call_on_close(self.abandon)
        return response

    def _respond(self, events: list[Event], client: ClientSocket) -> Response:
        if isinstance(first := events[0], Failed):
            return self.render_error(first.error)
        if isinstance(first, Finished) and not self.streaming:
            response = json_response(self.encode_reply(first))
            self.reservation.resize(self.reservation.size + (response.content_length or 0))
        else:
            stream = self._stream(events, client)
            stream = chain([next(stream)], stream)  # so that a mistake of ours is still a 500
            response = Response(stream, 200, _STREAM_HEADERS, content_type=self.stream_type)
        if headers := self.success_headers():
            response.headers.extend(headers)
        return response

    def _stream(self, events: list[Event], client: ClientSocket) -> Iterator[bytes]:
        def shortcut(events: list[Event]) -> bool:
            content = self.encode_all(events)
            return client.offer(b"%x\r\n%b\r\n" % (len(content), content))

        has_begun = False
        try:
            while not isinstance(events[-1], Finished | Failed):
                yield self.encode_all(events)
                has_begun = True
                events = self.job.mailbox.take(shortcut if client.is_plain else None)
                client.sendall()
            yield from self.encode_last(events)
        except Exception as problem:
            if not has_begun or isinstance(problem, OSError):  # the client's connection broke
                raise
            self.job.cancel(error := as_server_error(problem, self.job))
            yield from self.encode_last([Failed(error)])

    def encode_last(self, events: list[Event]) -> Iterator[bytes]:
        """Yields the chunks that end a stream."""
        yield self.encode_all(events)

    def encode_all(self, events: list[Event]) -> bytes:
        content = b"".join(
            [
                self.encode_keep_alive(event)
                if isinstance(event, _KEEP_ALIVES)
                else self.encode(event)
                for event in events
            ]
        )
        # Events that show nothing have still put off the next keep-alive.
        return content or self.encode_keep_alive(Working())

    def abandon(self) -> None:
        self.job.cancel(ClientLeft())
        self.reservation.release()

    def submit(self) -> None:
        """Starts the job. Refused or not, it will have one row and one last event."""
        try:
            self._accept()
        except Exception as problem:
            recorder, network = self.services.recorder, self.job.caller.network
            error = recorder.rejections.answer_to(network, as_server_error(problem, self.job))
            recorder.record(self.job, error)
            self.job.mailbox.close(Failed(error))

    def read(self) -> Json:
        return read_object(self.environ, self.settings)

    def check_before_reading(self) -> None:
        """Refuses what the headers alone rule out. Only a large body is worth asking Redis
        first."""
        with contextlib.suppress(Unavailable):  # a blocked request's row must heed `no_log` too
            self._identify()
        self._refuse_if_blocked()
        try:
            self._check_caller()
        except ServerError:
            self._glance_at_body()
            raise
        if not is_small(self.environ):
            self.services.jobs.check(self.job.caller)

    def _refuse_if_blocked(self) -> None:
        if self.settings.blocked_addresses or self.services.access.blocks:
            self._addresses.refuse_if_blocked(self.job.caller, self.settings)

    def _identify(self) -> None:
        """Looks the key up once, unless the body has brought one, or the keys have changed."""
        if self._identified_at != (state := (self.services.access.version, len(self.secrets))):
            identify(self.job.caller, self.secrets, self.services)
            self._identified_at = state
            self.reservation.stand_as(standing_of(self.job.caller))

    def _check_caller(self) -> None:
        self._identify()
        check_access(self.job.caller, self.secrets, self.environ, self.settings)
        self.services.access.check_maintenance(self.job.caller)

    def _glance_at_body(self) -> None:
        """Parses a refused request's small body, for the log and to learn whether to stream."""
        if is_small(self.environ):
            with contextlib.suppress(ServerError), give_up_after(_GLANCE_SECONDS):
                self.job.task = self.parse(self.read())

    def _accept(self) -> None:
        job, settings = self.job, self.settings
        self.check_before_reading()
        try:
            job.task = self.parse(self.read())
        finally:  # the key may have come with the body, or been revoked while that came
            self._check_caller()
        self._refuse_if_blocked()
        job.caller.user = user_of(job.caller, self.environ, self.secrets, self.services)
        job.session_id = next(filter(None, map(self.environ.get, _SESSION_HEADERS)), "")
        cluster = self.services.cluster
        model = model_for(job.task, job.caller, self.environ, cluster, self.ignores_unknown_model)
        job.model = model.name
        check_model(model, job.task, job.caller, cluster)
        if self.streaming:
            if not settings.enable_streaming:
                raise InvalidRequest(
                    "Streaming is disabled on this server. Turn it off in your client.",
                    code="streaming_disabled",
                )
            job.keep_alive_seconds = self.heartbeat
        if self.reservation.is_large:
            if isinstance(job.task, Generation) and model.context_size:
                # Otherwise every large story would stay whole while it waits for the tokenizer.
                job.task = roughly_trimmed(job.task, model.context_size)
                self.reservation.resize(footprint(job.task) + self.kept_bytes)
            job.on_state = partial(follow_large_job, self.reservation, self.kept_bytes)
        self.start(model)

    def start(self, model: Model) -> None:
        self.services.jobs.submit(self.job, model)


class BlockingHandler(RequestHandler):
    def encode(self, event: Content) -> bytes:
        raise NotImplementedError

    def encode_keep_alive(self, event: KeepAlive) -> bytes:
        raise NotImplementedError
