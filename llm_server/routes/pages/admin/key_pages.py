"""The list of keys, and each key's own page."""

from collections.abc import Mapping
from types import MappingProxyType
from urllib.parse import parse_qsl, urlencode

from flask import Response, g, request

from llm_server.database.keys import KeyChanges, model_names
from llm_server.errors import InvalidRequest, NeedsConfirming, ServerError
from llm_server.generation import Json
from llm_server.routes.admin import actions
from llm_server.routes.http.body import validated
from llm_server.routes.pages.admin.form_responses import ask, go_to, is_confirmed, reworded
from llm_server.routes.pages.admin.login import blueprint
from llm_server.routes.pages.formats import moment
from llm_server.routes.pages.idempotency import only_once
from llm_server.routes.pages.rendering import page
from llm_server.util.redaction import digest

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
_TICKED = ("moderated", "admin", "no_log", "lender")


def texts_of(key: Json) -> dict[str, str]:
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
    if "opened" in form:
        opened = dict(parse_qsl(form["opened"]))
        edited = [name for name in fields if form.get(name) != opened.get(name)]
        fields = {name: fields[name] for name in edited}
    return validated(KeyChanges, fields)


_MAX_KEYS = 200


@blueprint.get("/keys")
def keys() -> Response:
    search = actions.query().get("search", "")
    found = [
        key
        for key in reversed(actions.keys())
        if search.casefold() in f"{key['id']} {key['name']} {key['tier'] or ''}".casefold()
    ]
    shown, tiers = found[:_MAX_KEYS], actions.tier_names()
    return page("admin/keys.html", keys=shown, found=len(found), search=search, tiers=tiers)


@blueprint.route("/keys/new", methods=["GET", "POST"])
def new_key() -> Response:
    if request.method != "POST":
        return _form(None, {"moderated": "on"})
    try:
        key = only_once(g.form, lambda: actions.create_key(_checked_changes()))
    except (InvalidRequest, NeedsConfirming) as error:
        return _form(None, g.form, error)
    return page("admin/issued.html", key=key, deed="created")


@blueprint.route("/keys/<key_id>", methods=["GET", "POST"])
def edit_key(key_id: str) -> Response:
    key = actions.one_key(key_id)
    if request.method != "POST":
        return _form(key, (texts := texts_of(key)) | {"opened": urlencode(texts)})
    try:
        changes = _checked_changes(key_id)
        if not is_confirmed() and (danger := _danger_of(changes, key_id)):
            return ask(danger, "Save anyway", back=f"/keys/{key_id}")
        saved = actions.change_key(key_id, changes)
    except (InvalidRequest, NeedsConfirming) as error:
        return _form(key, g.form, error)
    return go_to("/keys", f"Saved {_name(saved)}.")


def _checked_changes(key_id: str = "") -> KeyChanges:
    """Raises its doubts, unless the form has shown these very ones."""
    try:
        changes = changes_in(g.form)
    except InvalidRequest as error:
        raise reworded(error, LABELS) from None
    warnings = "\n".join(actions.warnings(changes, key_id))
    if warnings and g.form.get("warned") != digest(warnings):
        raise NeedsConfirming(warnings)
    return changes


def _form(key: Json | None, form: Mapping[str, str], error: ServerError | None = None) -> Response:
    warned = digest(str(error)) if isinstance(error, NeedsConfirming) else None
    tiers = actions.tier_names()
    return page("admin/key.html", error, key=key, form=form, warned=warned, tiers=tiers)


def _danger_of(changes: KeyChanges, key_id: str) -> str | None:
    if key_id != g.admin.id or changes.admin or "admin" not in changes.model_fields_set:
        return None
    every_key = actions.keys()
    if sum(key["admin"] and key["state"] == "active" for key in every_key) > 1:
        return "You signed in with this key, and will be signed out."
    return "This is the only admin key. Only the server's command line could make another."


@blueprint.post("/keys/<key_id>/<any(revoke, restore):action>")
def revoke_key(key_id: str, action: str) -> Response:
    actions.change_key(key_id, KeyChanges(revoked=action == "revoke"))
    return go_to("/keys")


@blueprint.post("/keys/<key_id>/rotate")
def rotate_key(key_id: str) -> Response:
    if not is_confirmed():
        name = _name(actions.one_key(key_id))
        danger = f"The present key of {name} will stop working, and its requests will end."
        if key_id == g.admin.id:
            danger += " You signed in with it, so copy the new one to sign in again."
        return ask(danger, "Rotate", back=f"/keys/{key_id}")
    key = only_once(g.form, lambda: actions.rotate(key_id))
    return page("admin/issued.html", key=key, deed="rotated")


@blueprint.post("/keys/<key_id>/erase")
def erase_key(key_id: str) -> Response:
    name, path = _name(actions.one_key(key_id)), f"/keys/{key_id}"
    if not is_confirmed():
        danger = f"The stored text, addresses and headers of {name} will be gone for good."
        return ask(f"{danger} Its usage totals stay.", "Erase", back=path)
    erased = actions.erase_key(key_id)
    return go_to(path, f"Rows erased: {erased['rows']:,}. {erased['warning'] or ''}")


def _name(key: Json) -> str:
    return str(key["name"] or key["id"])
