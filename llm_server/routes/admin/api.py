"""`/admin/api`. It takes a Bearer key and never the pages' cookie, so it needs no CSRF token."""

from flask import Blueprint, Response, g, request
from pydantic import BaseModel

from llm_server.database.keys import KeyChanges
from llm_server.generation import Json
from llm_server.routes.admin import actions
from llm_server.routes.admin.access import admin_key
from llm_server.routes.http.body import read_object, validated
from llm_server.routes.http.context import json_response, services

blueprint = Blueprint("admin_api", __name__, url_prefix="/admin/api")


class BackendChanges(BaseModel):
    drained: bool


@blueprint.before_request
def require_admin() -> None:
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    g.admin = admin_key(secret.strip() if scheme.lower() == "bearer" else "")


@blueprint.after_request
def keep_private(response: Response) -> Response:
    response.headers["Cache-Control"] = "no-store"
    response.headers["X-Content-Type-Options"] = "nosniff"
    if response.status_code == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


@blueprint.get("/live")
def live() -> Response:
    return json_response(actions.live())


@blueprint.delete("/live/<request_id>")
def cancel(request_id: str) -> Response:
    actions.cancel(request_id)
    return json_response({"cancelled": request_id})


@blueprint.get("/backends")
def backends() -> Response:
    return json_response({"backends": actions.backends()})


@blueprint.patch("/backends/<path:name>")
def drain(name: str) -> Response:
    return json_response(actions.drain(name, validated(BackendChanges, _body()).drained))


@blueprint.get("/tokens")
def keys() -> Response:
    return json_response({"tokens": actions.keys()})


@blueprint.post("/tokens")
def create_key() -> Response:
    return json_response(actions.create_key(validated(KeyChanges, _body())), 201)


@blueprint.get("/tokens/<key_id>")
def one_key(key_id: str) -> Response:
    return json_response(actions.one_key(key_id))


@blueprint.patch("/tokens/<key_id>")
def change_key(key_id: str) -> Response:
    return json_response(actions.change_key(key_id, validated(KeyChanges, _body())))


@blueprint.delete("/tokens/<key_id>")
def revoke_key(key_id: str) -> Response:
    return json_response(actions.change_key(key_id, KeyChanges(revoked=True)))


@blueprint.get("/usage")
def usage() -> Response:
    return json_response(actions.usage())


@blueprint.get("/requests")
def requests() -> Response:
    return json_response(actions.requests())


@blueprint.get("/requests/<request_id>")
def one_request(request_id: str) -> Response:
    return json_response(actions.one_request(request_id))


def _body() -> Json:
    """Unlike on the public API, null means something here: it removes a key's limit."""
    return read_object(request.environ, services().settings, optional=True, nulls=True)
