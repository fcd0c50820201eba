"""Takes in a request's bytes within the limits, and gets rid of those that nobody reads."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from wsgiref.types import WSGIEnvironment

import gevent
from flask import Response, g, has_request_context, request
from gunicorn.http.body import ChunkedReader
from gunicorn.http.errors import ParseException

from llm_server.accounts.access import needs_key
from llm_server.accounts.caller import Caller
from llm_server.config.schema import Settings
from llm_server.errors import InvalidRequest, RequestTimeout, TooLarge, UnsupportedEncoding
from llm_server.generation import Generation
from llm_server.resources.byte_budget import Reservation, Standing, footprint
from llm_server.resources.connections import ClientConnections
from llm_server.routes.http.callers import optional_caller
from llm_server.routes.http.client_socket import SOCKET, hang_up
from llm_server.routes.http.context import services
from llm_server.routes.http.paths import FORCE_CLOSE
from llm_server.util.deadlines import yield_to_loop
from llm_server.workers.job import Job, JobState

RESERVATION = "llm_server.reservation"

_IS_WHOLE = "llm_server.body_is_whole"  # absent until reading begins
_SMALL = 64 << 10
_FIRST_STEP = 8 << 10
_STEP = 256 << 10
_CHUNKS_AT_ONCE = 256
_COMPRESSIONS = ("gzip", "x-gzip", "deflate", "br", "zstd", "compress")  # some clients say "utf-8"


def is_small(environ: WSGIEnvironment) -> bool:
    length = environ.get("CONTENT_LENGTH")
    return int(length) <= _SMALL if length else "HTTP_TRANSFER_ENCODING" not in environ


def reservation_of(environ: WSGIEnvironment) -> Reservation:
    """The reservation lasts until the view returns, unless a RequestHandler has set its own."""
    if RESERVATION not in environ:
        caller = optional_caller(environ, services())
        standing = "member" if "admin" in g or "member" in g else standing_of(caller)
        environ[RESERVATION] = Reservation(services().byte_budget, caller.network, standing)
    reservation: Reservation = environ[RESERVATION]
    return reservation


def standing_of(caller: Caller) -> Standing:
    if caller.key:
        return "member" if caller.key.state == "active" else "stranger"
    return "stranger" if needs_key(caller, services().settings) else "keyless"


def yield_if_large() -> None:
    if has_request_context() and (reservation := request.environ.get(RESERVATION)):
        reservation.yield_to_loop()


def follow_large_job(reservation: Reservation, kept_bytes: int, job: Job) -> None:
    """Lets others run at each change of state, and frees what was trimmed from the prompt."""
    reservation.yield_to_loop()
    if job.state is JobState.QUEUED and job.reply and isinstance(job.task, Generation):
        sent = job.reply.generation  # The log then has what the engine was given.
        memory = sent.memory[sent.pinned :]
        job.task = replace(job.task, prompt=sent.prompt, memory=memory, messages=sent.messages)
        size = footprint(sent) + kept_bytes
        if reservation.size:  # The client may have left meanwhile.
            reservation.resize(size)
        reservation.yield_to_loop()


def read_body(environ: WSGIEnvironment, settings: Settings) -> bytes:
    """Content-Type is not looked at: `curl -d` and several clients get it wrong."""
    environ[_IS_WHOLE] = False
    limit, length = settings.max_request_bytes, int(environ.get("CONTENT_LENGTH") or 0)
    if length > limit:
        raise too_large(limit)
    encoding = environ.get("HTTP_CONTENT_ENCODING", "").strip().lower()
    if encoding and any(name.strip() in _COMPRESSIONS for name in encoding.split(",")):
        advice = "Send it with no Content-Encoding."
        message = f"The request is compressed with {encoding[:32]}. {advice}"
        raise UnsupportedEncoding(message)
    reservation, connections = reservation_of(environ), services().connections
    reservation.reserve(0, length)
    try:
        with gevent.Timeout(settings.request_timeout, TimeoutError):
            content = _read(environ, reservation, connections, length, limit)
    except TimeoutError:
        seconds = settings.request_timeout
        raise RequestTimeout(f"The request did not arrive within {seconds:g} s.") from None
    except (OSError, ParseException):
        raise InvalidRequest("The request's body is cut off or badly chunked.") from None
    finally:
        connections.note_busy()
    if len(content) > limit:
        raise too_large(limit)
    environ[_IS_WHOLE] = True
    return content


def _read(
    environ: WSGIEnvironment,
    reservation: Reservation,
    connections: ClientConnections,
    length: int,
    limit: int,
) -> bytes:
    """Room is taken before each step. Steps start small, so that silence takes little."""
    reader = getattr(environ["wsgi.input"], "reader", None)
    if isinstance(reader, ChunkedReader) and reader.parser:
        reader.parser = _with_pauses(reader.parser)
    pieces, size, most = [], 0, length or limit + 1
    while step := min(most - size, max(size, _FIRST_STEP), _STEP):
        reservation.reserve(size + step, size + step)
        connections.note_idle()
        pieces.append(environ["wsgi.input"].read(step))
        size += len(pieces[-1])
        if len(pieces[-1]) < step:
            break
        if size > _STEP:  # a fast sender never makes us wait
            yield_to_loop()
    if size < length:
        raise ConnectionAbortedError
    reservation.resize(size)
    return b"".join(pieces)


def _with_pauses(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Gunicorn would gather a whole step without a pause, even from chunks of one byte."""
    for number, chunk in enumerate(chunks, 1):
        yield chunk
        if not number % _CHUNKS_AT_ONCE:
            yield_to_loop()


def too_large(limit: int) -> TooLarge:
    return TooLarge(f"The request is too large: the limit is {int(limit)} bytes.")


def hang_up_if_unread(response: Response) -> Response:
    """Gunicorn would read on to the next request, at great cost and without letting others run."""
    environ = request.environ
    is_whole = environ.get(_IS_WHOLE)
    if (is_whole is False or (is_whole is None and not is_small(environ))) and SOCKET in environ:
        if force_close := environ.get(FORCE_CLOSE):
            force_close()
        response.call_on_close(partial(hang_up, environ[SOCKET]))
    return response


def release_reservation(_: BaseException | None) -> None:
    if reservation := request.environ.pop(RESERVATION, None):
        reservation.release()
