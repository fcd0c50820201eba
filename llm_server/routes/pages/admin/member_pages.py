"""The list of members, and the page of each member and of each further key."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from types import MappingProxyType
from urllib.parse import parse_qsl, quote, urlencode

from flask import Response, g, request

from llm_server.accounts.admin_warnings import ONLY_ADMIN, leaves_no_admin
from llm_server.database.keys import (
    Key,
    KeyChanges,
    MemberChanges,
    OwnLimits,
    load_keys,
    model_names,
    seconds_of,
)
from llm_server.errors import InvalidRequest, NeedsConfirming, ServerError
from llm_server.generation import Json
from llm_server.routes.admin import actions, members
from llm_server.routes.http.body import validated
from llm_server.routes.http.context import services
from llm_server.routes.pages.admin.form_responses import ask, go_to, is_confirmed, reworded
from llm_server.routes.pages.admin.login import blueprint
from llm_server.routes.pages.formats import moment
from llm_server.routes.pages.idempotency import only_once
from llm_server.routes.pages.rendering import page
from llm_server.util.redaction import digest, without_keys

# Where the form's word is not the field's name.
LABELS = MappingProxyType(
    {
        "max_uses": "Uses",
        "daily_tokens": "Tokens a day",
        "requests_per_minute": "Requests a minute",
        "simultaneous": "Requests at once",
        "expires_at": "Expires",
        "user_header": "User header",
    }
)

_OPTIONAL = (*LABELS, "priority", "tier", "lent")
_TICKED = ("moderated", "admin", "no_log", "lender", "trusted")
_OF_MEMBER = ("tier", "lent", "moderated", "no_log")  # A further key's form lacks these.
_MAX_LISTED = 200
_UNCHOSEN = "?"


def texts_of(key: Json) -> dict[str, str]:
    if key["member"] != key["id"]:
        own = key["own"] or asdict(OwnLimits())
        key = (
            key | own | dict.fromkeys(_OF_MEMBER) | {"name": key["label"], "has_own_priority": True}
        )
    expiry = key["expires_at"]
    values = {name: key[name] for name in ("name", *_OPTIONAL)} | {
        "priority": key["priority"] if key["has_own_priority"] else None,
        "models": ", ".join(key["models"]),
        "expires_at": expiry if expiry is None else moment(expiry, "%FT%T").removesuffix(":00"),
    }
    texts = {name: str(value).strip() for name, value in values.items() if value is not None}
    return texts | {name: "on" for name in _TICKED if key[name]}


def changes_in(form: Mapping[str, str]) -> KeyChanges:
    """An empty field removes its limit. One that is still as in `opened` is left out, since someone
    else may have changed it meanwhile."""
    fields: Json = {
        "name": form.get("name", ""),
        "models": model_names(form.get("models")),
        **{name: form.get(name) for name in _OPTIONAL},
        **{name: name in form for name in _TICKED},
    }
    if "member" in form:
        fields = {name: value for name, value in fields.items() if value and name not in _OF_MEMBER}
        fields["member"] = form["member"]
    if "opened" in form:
        opened = dict(parse_qsl(form["opened"]))
        edited = [name for name in fields if form.get(name) != opened.get(name)]
        fields = {name: fields[name] for name in edited}
    return validated(KeyChanges, fields)


@blueprint.get("/keys")
@blueprint.get("/members")
def list_members() -> Response:
    search = actions.query().get("search", "")
    found = members.members(search)[::-1]
    shown, tiers = found[:_MAX_LISTED], members.tier_names()
    search = without_keys(search)
    return page("admin/members.html", members=shown, found=len(found), search=search, tiers=tiers)


@blueprint.post("/members/search")
def search_members() -> Response:
    typed = g.form.get("search", "")
    pasted = services().access.find_key(typed)
    return go_to(_list_path(pasted.member if pasted else without_keys(typed)))


def _list_path(search: str | None = None) -> str:
    search = g.form.get("search", "") if search is None else search
    return f"/members?{urlencode({'search': search})}" if search else "/members"


@blueprint.post("/members")
def change_members() -> Response:
    ids = [name.removeprefix("member-") for name in g.form if name.startswith("member-")]
    if "all" in g.form:
        ids = [member["id"] for member in members.members(g.form.get("search", ""))]
    if not ids:
        return go_to(_list_path(), "Nothing was changed: select some members first.")
    action, tier = g.form.get("action"), g.form.get("tier")
    whom = f"{len(ids):,} members" if len(ids) > 1 else _name(members.one_key(ids[0]))
    if action == "tier" and tier == _UNCHOSEN:
        return go_to(_list_path(), "Nothing was changed: choose a tier first.")
    if action == "tier":
        members.change_members(ids, MemberChanges(tier=tier))
        return go_to(_list_path(), f"Moved {whom} to {f'the tier {tier}' if tier else 'no tier'}.")
    if action == "suspend" and not is_confirmed():
        danger = f"All keys, requests and sign-ins of {whom} will end until you restore them."
        return ask(
            f"{danger} {danger_to_admins(lambda key: key.member in ids)}", "Suspend", _list_path()
        )
    members.change_members(ids, MemberChanges(suspended=action == "suspend"))
    return go_to(_list_path(), f"{'Suspended' if action == 'suspend' else 'Restored'} {whom}.")


def danger_to_admins(loses_rights: Callable[[Key], bool]) -> str:
    """Says what it would mean for the admins if these keys stopped working, if it would matter."""
    if leaves_no_admin(services().database.run(load_keys).values(), loses_rights):
        return ONLY_ADMIN
    return "You signed in with this key, and will be signed out." if loses_rights(g.admin) else ""


@blueprint.route("/keys/new", methods=["GET", "POST"])
def new_key() -> Response:
    if request.method != "POST":
        member = actions.query().get("member")
        return _form(None, {"member": member} if member else {"moderated": "on"})
    try:
        key = only_once(g.form, lambda: members.create_key(_checked_changes()))
    except (InvalidRequest, NeedsConfirming) as error:
        return _form(None, g.form, error)
    return page("admin/issued.html", key=key, deed="created")


@blueprint.route("/keys/<key_id>", methods=["GET", "POST"])
def edit_key(key_id: str) -> Response:
    key = members.one_key(key_id)
    if request.method != "POST":
        search = {"search": actions.query().get("search", "")}
        return _form(key, (texts := texts_of(key)) | {"opened": urlencode(texts)} | search)
    try:
        changes = _checked_changes(key_id)
        if not is_confirmed() and (danger := _danger_of(changes, key_id)):
            return ask(danger, "Save anyway", back=f"/keys/{key_id}")
        saved = members.change_key(key_id, changes)
    except (InvalidRequest, NeedsConfirming) as error:
        return _form(key, g.form, error)
    return go_to(
        _list_path() if key_id == key["member"] else _home_of(key), f"Saved {_name(saved)}."
    )


def _checked_changes(key_id: str = "") -> KeyChanges:
    """Raises its doubts, unless the form has shown these very ones."""
    try:
        changes = changes_in(g.form)
    except InvalidRequest as error:
        raise reworded(error, LABELS) from None
    warnings = "\n".join(members.warnings(changes, key_id))
    if warnings and g.form.get("warned") != digest(warnings):
        raise NeedsConfirming(warnings)
    return changes


def _form(key: Json | None, form: Mapping[str, str], error: ServerError | None = None) -> Response:
    member_id = key["member"] if key else form.get("member")
    return page(
        "admin/key.html",
        error,
        key=key,
        member=member_id and members.one_member(member_id),
        is_further=bool(member_id) and member_id != (key and key["id"]),
        form=form,
        warned=digest(str(error)) if isinstance(error, NeedsConfirming) else None,
        tiers=members.tier_names(),
        list_path=_list_path(form.get("search", "")),
    )


def _danger_of(changes: KeyChanges, key_id: str) -> str:
    is_demoted = "admin" in changes.model_fields_set and not changes.admin
    has_ended = bool(changes.expires_at and seconds_of(changes.expires_at) <= time.time())
    return danger_to_admins(
        lambda key: (
            (key.id == key_id and is_demoted) or (has_ended and key_id in (key.id, key.member))
        )
    )


@blueprint.post("/keys/<key_id>/<any(revoke, restore):action>")
def revoke_key(key_id: str, action: str) -> Response:
    key = members.one_key(key_id)
    if action == "revoke" and not is_confirmed():
        danger = f"The key {_key_name(key)} will stop working, and its requests will end."
        return ask(
            f"{danger} {danger_to_admins(lambda key: key.id == key_id)}", "Revoke", _home_of(key)
        )
    members.change_key(key_id, KeyChanges(revoked=action == "revoke"))
    return go_to(_home_of(key), f"{action.capitalize()}d the key {_key_name(key)}.")


@blueprint.post("/keys/<key_id>/rotate")
def rotate_key(key_id: str) -> Response:
    if not is_confirmed():
        key = members.one_key(key_id)
        danger = f"The present key {_key_name(key)} will stop working, and its requests will end."
        if key_id == g.admin.id:
            danger += " You signed in with it, so copy the new one to sign in again."
        return ask(danger, "Rotate", _home_of(key))
    key = only_once(g.form, lambda: members.rotate(key_id))
    return page("admin/issued.html", key=key, deed="rotated")


@blueprint.post("/keys/<key_id>/link")
def sign_in_link(key_id: str) -> Response:
    return page("admin/linked.html", member=only_once(g.form, lambda: members.sign_in_link(key_id)))


@blueprint.post("/keys/<key_id>/unlink")
def unlink_member(key_id: str) -> Response:
    key = members.one_key(key_id)
    if not is_confirmed():
        danger = f"The linked account will no longer sign in as {_name(key)}, whose keys stay."
        return ask(danger, "Unlink", _home_of(key))
    members.unlink(key["member"])
    return go_to(_home_of(key), f"Unlinked the account of {_name(key)}.")


@blueprint.post("/keys/<key_id>/erase")
def erase_member(key_id: str) -> Response:
    key = members.one_key(key_id)
    if not is_confirmed():
        danger = f"The stored text, addresses and headers of {_name(key)} will be gone for good."
        return ask(f"{danger} Their usage totals stay.", "Erase", _home_of(key))
    erased = members.erase_member(key_id)
    return go_to(_home_of(key), f"Rows erased: {erased['rows']:,}. {erased['warning'] or ''}")


def _home_of(key: Json) -> str:
    return f"/keys/{quote(key['member'])}"


def _name(key: Json) -> str:
    return str(key["name"] or key["member"])


def _key_name(key: Json) -> str:
    return f"{key['label'] or key['id']} of {_name(key)}"
