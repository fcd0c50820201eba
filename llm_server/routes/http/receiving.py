"""Takes in a request's bytes within the limits, and gets rid of those that nobody reads."""

from collections.abc import Iterator
from functools import partial
from wsgiref.types import WSGIEnvironment

import gevent
from flask import Response, has_request_context, request
from gunicorn.http.body import ChunkedReader
from gunicorn.http.errors import ParseException

from llm_server.accounts.connections import Connections
from llm_server.accounts.ledger import Holding
from llm_server.config.schema import Settings
from llm_server.deadlines import let_others_run
from llm_server.errors import InvalidRequest, RequestTimeout, TooLarge, UnsupportedEncoding
from llm_server.routes.http.callers import addresses
from llm_server.routes.http.client_socket import SOCKET, hang_up
from llm_server.routes.http.context import services
from llm_server.routes.http.paths import FORCE_CLOSE

HOLDING = "llm_server.holding"

_IS_WHOLE = "llm_server.body_is_whole"  # absent until reading begins
_SMALL = 64 << 10
_FIRST_STEP = 8 << 10
_STEP = 256 << 10
_CHUNKS_AT_ONCE = 256
_COMPRESSIONS = ("gzip", "x-gzip", "deflate", "br", "zstd", "compress")  # some clients say "utf-8"


def is_small(environ: WSGIEnvironment) -> bool:
    length = environ.get("CONTENT_LENGTH")
    return int(length) <= _SMALL if length else "HTTP_TRANSFER_ENCODING" not in environ


def holding_of(environ: WSGIEnvironment) -> Holding:
    """It lasts until the view returns, unless a RequestHandler has put its own there."""
    if HOLDING not in environ:
        network = addresses().caller(environ, services().settings).network
        environ[HOLDING] = Holding(services().ledger, network)
    holding: Holding = environ[HOLDING]
    return holding


def breathe() -> None:
    """Between two steps whose cost grows with the request."""
    if has_request_context() and (holding := request.environ.get(HOLDING)):
        holding.breathe()


def read_body(environ: WSGIEnvironment, settings: Settings) -> bytes:
    """Content-Type is not looked at: `curl -d` and several clients get it wrong."""
    environ[_IS_WHOLE] = False
    limit, length = settings.max_request_bytes, int(environ.get("CONTENT_LENGTH") or 0)
    if length > limit:
        raise too_large(limit)
    encoding = environ.get("HTTP_CONTENT_ENCODING", "").strip().lower()
    if encoding and any(name.strip() in _COMPRESSIONS for name in encoding.split(",")):
        message = (
            f"The request is compressed with {encoding[:32]}. Send it with no Content-Encoding."
        )
        raise UnsupportedEncoding(message)
    holding, connections = holding_of(environ), services().connections
    holding.announce(length)
    try:
        with gevent.Timeout(settings.request_timeout, TimeoutError):
            content = _read(environ, holding, connections, length, limit)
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
    environ: WSGIEnvironment, holding: Holding, connections: Connections, length: int, limit: int
) -> bytes:
    """Room is taken before each step. Steps start small, so that silence takes little."""
    reader = getattr(environ["wsgi.input"], "reader", None)
    if isinstance(reader, ChunkedReader) and reader.parser:
        reader.parser = _with_pauses(reader.parser)
    pieces, size, most = [], 0, length or limit + 1
    while step := min(most - size, max(size, _FIRST_STEP), _STEP):
        holding.grow_to(size + step)
        connections.note_idle()
        pieces.append(environ["wsgi.input"].read(step))
        size += len(pieces[-1])
        if len(pieces[-1]) < step:
            break
        if size > _STEP:  # a fast sender never makes us wait
            let_others_run()
    if size < length:
        raise ConnectionAbortedError
    holding.settle(size)
    return b"".join(pieces)


def _with_pauses(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Gunicorn would gather a whole step without a pause, even from chunks of one byte."""
    for number, chunk in enumerate(chunks, 1):
        yield chunk
        if not number % _CHUNKS_AT_ONCE:
            let_others_run()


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


def release_holding(_: BaseException | None) -> None:
    if holding := request.environ.pop(HOLDING, None):
        holding.release()
