"""The routes of oobabooga's API. Its blocking call is Kobold's `/v1/generate`."""

import contextlib

from flask import Blueprint, Response, current_app, request
from flask_sock import Sock
from simple_websocket import ConnectionClosed, Server
from typing_extensions import TypedDict

from llm_server.errors import InvalidRequest
from llm_server.routes.description import TEXT, Connection, Dialect, Operation, about_a_model
from llm_server.routes.http.callers import addresses
from llm_server.routes.http.client_socket import SOCKET
from llm_server.routes.http.context import json_response, services
from llm_server.routes.http.models import model_in_question
from llm_server.routes.v1.handler import OobaHandler
from llm_server.routes.v1.websocket import SafeSocket, close, frames, is_handshake

blueprint = Blueprint("ooba", __name__)
_sock = Sock()


@blueprint.before_request
def prepare_websocket() -> None:
    if request.url_rule and request.url_rule.websocket:
        if not is_handshake(request.environ):
            raise InvalidRequest("This is a websocket endpoint, and the handshake is not valid.")
        settings = services().settings
        services().connections.admit_websocket(addresses().caller(request.environ, settings))
        request.environ[SOCKET] = SafeSocket(request.environ, settings.send_timeout)
        # flask-sock takes its options from here only. The library's own size limit is a last
        # resort that closes without a word; `frames` refuses sooner, and says why.
        options = {"max_message_size": 2 * settings.max_request_bytes, "receive_bytes": 16384}
        current_app.config["SOCK_SERVER_OPTIONS"] = options


@_sock.route("/v1/stream", bp=blueprint)  # type: ignore[untyped-decorator]
def stream(websocket: Server) -> None:
    try:
        with contextlib.suppress(ConnectionClosed, OSError):
            for frame in frames(websocket, services()):
                handler = OobaHandler(websocket, frame)
                del frame  # it would stay in memory while the request waits
                handler.serve()
                del handler  # and this, while the socket is idle
    finally:
        close(websocket)


@blueprint.route("/v1/stream", methods=["GET", "POST"])
def not_a_websocket() -> Response:
    """A websocket: send a request like that of `/v1/generate`, and read `text_stream` frames."""
    return Response("This is a websocket endpoint.", 400, content_type="text/plain")


@blueprint.get("/v1/internal/model/info")
def model_info() -> Response:
    """The model's name, as oobabooga gives it."""
    name = model_in_question().name
    return json_response({"model_name": name, "lora_names": []})


class ModelInfo(TypedDict):
    model_name: str
    lora_names: list[str]


DIALECT = Dialect(
    blueprint,
    {
        "stream": Operation({}, generates=True),
        "not_a_websocket": Operation({}, others={400: ("Not a websocket.", TEXT, str)}),
        "model_info": about_a_model(ModelInfo),
    },
    (
        Connection(
            "oobabooga clients",
            "The streaming URL; the blocking URL is KoboldAI's",
            "/api/v1/stream",
            is_websocket=True,
        ),
    ),
)
