"""The route at which a lender's tunnel ends."""

import contextlib

from flask import Blueprint, Response, current_app, g, request
from flask_sock import Sock
from simple_websocket import ConnectionClosed, Server
from typing_extensions import TypedDict

from llm_server.accounts.caller import Caller
from llm_server.errors import Forbidden, InvalidRequest
from llm_server.lending.protocol import MAX_ANSWER_BYTES, ROUTE, SILENCE_SECONDS
from llm_server.lending.tunnel import Tunnel
from llm_server.queue.rpc import LOANS
from llm_server.routes.description import JSON, Dialect, Operation
from llm_server.routes.http.callers import known_caller
from llm_server.routes.http.client_socket import SOCKET
from llm_server.routes.http.context import json_response, services
from llm_server.routes.v1.websocket import SafeSocket, close, is_handshake
from llm_server.services import Services
from llm_server.workers.jobs import shutting_down

blueprint = Blueprint("lending", __name__)
_sock = Sock()

_MAX_UNREAD_BYTES = 16 * MAX_ANSWER_BYTES
_RELOADING_SECONDS = 10
_STOPPING_SECONDS = 0.5


class _Host:
    def __init__(self, services: Services, caller: Caller) -> None:
        self._services = services
        self._caller = caller

    def why_barred(self) -> str | None:
        reason = self._services.access.why_barred(self._caller)
        return str(reason) if reason else None

    def seconds_to_move(self) -> float | None:
        if self._services.jobs.closed:  # there may be nowhere to move to
            return _STOPPING_SECONDS
        return _RELOADING_SECONDS if self._services.connections.is_retiring else None

    def knows_every_model(self) -> bool:
        return self._services.cluster.knows_every_model

    def announce(self) -> None:
        self._services.rpc.ask(LOANS)


@blueprint.before_request
def admit_lender() -> None:
    g.lender = caller = known_caller(request.environ, services(), required=True)
    if not (caller.key and caller.key.lender):
        message = "This key may not lend. Ask the admin for one that may."
        raise Forbidden(message, code="not_a_lender")
    if services().jobs.closed:
        raise shutting_down()
    if request.url_rule and request.url_rule.websocket:
        if not is_handshake(request.environ):
            raise InvalidRequest("This is a websocket endpoint, and the handshake is not valid.")
        # A small compressed frame could swell a thousandfold before its size is checked.
        request.environ.pop("HTTP_SEC_WEBSOCKET_EXTENSIONS", None)
        request.environ[SOCKET] = SafeSocket(request.environ, 2 * SILENCE_SECONDS)
        options = {"max_message_size": MAX_ANSWER_BYTES, "receive_bytes": 1 << 16}
        current_app.config["SOCK_SERVER_OPTIONS"] = options


@_sock.route(ROUTE, bp=blueprint)  # type: ignore[untyped-decorator]
def tunnel(websocket: Server) -> None:
    def hang_up_if_flooded() -> bool:
        if sum(map(len, websocket.input_buffer)) > _MAX_UNREAD_BYTES:
            websocket.sock.shutdown()
        return False

    websocket.sock.is_flooded = hang_up_if_flooded
    host = _Host(services(), g.lender)
    try:
        with contextlib.suppress(ConnectionClosed, OSError):
            Tunnel(websocket, g.lender.key.id, services().lenders, host).run()
    finally:
        close(websocket)


@blueprint.get(ROUTE)
def knock() -> Response:
    """Whether this key may lend. `llm-server lend` opens a websocket here."""
    return json_response({"may_lend": True})


class MayLend(TypedDict):
    may_lend: bool


DIALECT = Dialect(
    blueprint,
    {"tunnel": Operation({}), "knock": Operation({JSON: MayLend}, (401, 403, 503), needs_key=True)},
)
