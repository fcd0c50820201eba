"""`/admin/api`. It takes a Bearer key and never the pages' cookie, so it needs no CSRF token."""

from typing import Literal

from flask import Blueprint, Response, g, request
from pydantic import BaseModel, ConfigDict

from llm_server.accounts.erasing import subject_of
from llm_server.database.invites import InviteFields
from llm_server.database.keys import KeyChanges, MemberChanges
from llm_server.errors import InvalidRequest
from llm_server.generation import Json
from llm_server.routes.admin import actions, community, members
from llm_server.routes.admin.access import admin_key
from llm_server.routes.admin.history import HistoryFilter, history, history_csv
from llm_server.routes.http.body import read_object, validated
from llm_server.routes.http.context import json_response, services

blueprint = Blueprint("admin_api", __name__, url_prefix="/admin/api")

_TAKE_FILTERS = (
    "admin_api.list_members",
    "admin_api.revoke_invite",
    "admin_api.keys",
    "admin_api.usage",
    "admin_api.history",
    "admin_api.requests",
)


class NoFilter(BaseModel):
    """A filter that is ignored would pass for one that matches everything."""

    model_config = ConfigDict(extra="forbid")


class KeyFilter(NoFilter):
    name: str | None = None
    tier: str | None = None
    state: Literal["active", "expired", "revoked", "suspended"] | None = None
    member: str | None = None


class MemberFilter(NoFilter):
    search: str = ""


class RevokingFields(NoFilter):
    suspend_members: bool = False


class ErasureFields(NoFilter):
    address: str | None = None
    request: str | None = None


class BackendChanges(BaseModel):
    drained: bool


@blueprint.before_request
def require_admin() -> None:
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    g.admin = admin_key(secret.strip() if scheme.lower() == "bearer" else "")
    if request.endpoint not in _TAKE_FILTERS:
        validated(NoFilter, actions.query())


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


@blueprint.delete("/backends/<path:name>")
def disconnect(name: str) -> Response:
    return json_response(actions.disconnect(name))


@blueprint.get("/members")
def list_members() -> Response:
    return json_response(
        {"members": members.members(validated(MemberFilter, actions.query()).search)}
    )


@blueprint.get("/members/<name>")
def one_member(name: str) -> Response:
    return json_response(members.one_member(name))


@blueprint.patch("/members/<name>")
def change_member(name: str) -> Response:
    changes = validated(MemberChanges, _body())
    member = members.change_member(name, changes)
    return json_response(member | {"warnings": members.warnings(changes, member["id"])})


@blueprint.post("/members/<name>/<any(suspend, restore):action>")
def suspend_member(name: str, action: str) -> Response:
    return json_response(members.change_member(name, MemberChanges(suspended=action == "suspend")))


@blueprint.post("/members/<name>/unlink")
def unlink_member(name: str) -> Response:
    return json_response(members.unlink(name))


@blueprint.post("/members/<name>/link")
def sign_in_link(name: str) -> Response:
    return json_response(members.sign_in_link(name), 201)


@blueprint.get("/tokens")
def keys() -> Response:
    wanted = validated(KeyFilter, actions.query()).model_dump(exclude_none=True).items()
    found = members.keys()
    return json_response({"tokens": [key for key in found if wanted <= key.items()]})


@blueprint.post("/tokens")
def create_key() -> Response:
    changes = validated(KeyChanges, _body())
    warnings = members.warnings(changes)
    return json_response(members.create_key(changes) | {"warnings": warnings}, 201)


@blueprint.get("/tokens/<key_id>")
def one_key(key_id: str) -> Response:
    return json_response(members.one_key(key_id))


@blueprint.patch("/tokens/<key_id>")
def change_key(key_id: str) -> Response:
    changes = validated(KeyChanges, _body())
    key = members.change_key(key_id, changes)
    return json_response(key | {"warnings": members.warnings(changes, key["id"])})


@blueprint.delete("/tokens/<key_id>")
def revoke_key(key_id: str) -> Response:
    key = members.change_key(key_id, changes := KeyChanges(revoked=True))
    return json_response(key | {"warnings": members.warnings(changes, key["id"])})


@blueprint.post("/tokens/<key_id>/rotate")
def rotate_key(key_id: str) -> Response:
    return json_response(members.rotate(key_id))


@blueprint.post("/members/<name>/erase")
@blueprint.post("/tokens/<name>/erase")
def erase_member(name: str) -> Response:
    return json_response(members.erase_member(name))


@blueprint.post("/erase")
def erase() -> Response:
    wanted = validated(ErasureFields, _body())
    return json_response(actions.erase(subject_of(wanted.address, wanted.request)))


@blueprint.post("/backup")
def backup() -> Response:
    return json_response(actions.backup(), 201)


@blueprint.get("/invites")
def invites() -> Response:
    return json_response({"invites": community.invites()})


@blueprint.post("/invites")
def add_invite() -> Response:
    return json_response(community.add_invite(validated(InviteFields, _body())), 201)


@blueprint.delete("/invites/<invite_id>")
def revoke_invite(invite_id: str) -> Response:
    wanted = validated(RevokingFields, actions.query() | _body())
    return json_response(community.revoke_invite(invite_id, wanted.suspend_members))


@blueprint.get("/blocks")
def blocks() -> Response:
    return json_response({"blocks": community.blocks()})


@blueprint.post("/blocks")
def add_block() -> Response:
    return json_response(community.add_block(validated(community.BlockFields, _body())), 201)


@blueprint.delete("/blocks/<path:address>")
def remove_block(address: str) -> Response:
    return json_response({"removed": address, "warning": community.remove_block(address) or None})


@blueprint.get("/maintenance")
def maintenance() -> Response:
    return json_response(community.maintenance())


@blueprint.put("/maintenance")
def switch_maintenance() -> Response:
    return json_response(community.switch_maintenance(validated(community.Maintenance, _body())))


@blueprint.get("/usage")
def usage() -> Response:
    filters = actions.query()
    match filters.pop("format", "json"):
        case "json":
            return json_response(actions.usage(filters))
        case "csv":
            return actions.usage_csv(filters)
    raise InvalidRequest("The field format should be json or csv.", field="format")


@blueprint.get("/history", endpoint="history")
def hourly_history() -> Response:
    wanted = validated(HistoryFilter, actions.query())
    return history_csv(wanted) if wanted.format == "csv" else json_response(history(wanted))


@blueprint.get("/requests")
def requests() -> Response:
    return json_response(actions.search_requests(actions.query()))


@blueprint.get("/requests/<request_id>")
def one_request(request_id: str) -> Response:
    return json_response(actions.one_request(request_id))


def _body() -> Json:
    """Unlike on the public API, null means something here: it removes a key's limit."""
    return read_object(request.environ, services().settings, optional=True, nulls=True)
