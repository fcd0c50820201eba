"""The admin pages. Each change is a plain form, answered with a redirect."""

import contextlib
import re
from typing import get_args
from urllib.parse import urlencode

import orjson
from flask import Blueprint, Response, g, request

from llm_server.database.browsing import MOST_TIMED, Outcome
from llm_server.database.keys import KeyChanges
from llm_server.database.sessions import has_admin
from llm_server.errors import InvalidRequest, NotFound, ServerError, Unauthorized
from llm_server.generation import Json, message_text
from llm_server.routes.admin import actions
from llm_server.routes.admin.access import admin_key
from llm_server.routes.http.body import validated
from llm_server.routes.http.context import services
from llm_server.routes.http.origin import public_origin
from llm_server.routes.pages import session
from llm_server.routes.pages.rendering import page

blueprint = Blueprint("admin", __name__, url_prefix="/admin")

_MOST_KEYS = 200
_KEY_LIMITS = ("max_uses", "daily_tokens", "requests_per_minute", "simultaneous", "expires_at")


@blueprint.before_request
def require_admin() -> Response | None:
    if request.endpoint == "pages.admin.sign_in":
        return None
    if not (key := session.signed_in_key()):
        return _sign_in_page()
    g.admin, g.csrf = key, session.csrf_token()
    if request.method == "POST":
        g.form = session.read_form()
        session.check_csrf_token()
    return None


@blueprint.route("/sign-in", methods=["GET", "POST"])
def sign_in() -> Response:
    if request.method != "POST":
        return _go_to("")
    try:
        key = admin_key(session.read_form().get("key", ""))
    except ServerError as error:
        return _sign_in_page(error)
    return session.sign_in(_go_to(""), key)


def _sign_in_page(error: ServerError | None = None) -> Response:
    response = page("admin/sign_in.html", error, is_open=services().database.run(has_admin))
    response.status_code = (error or Unauthorized).status
    return response


@blueprint.post("/sign-out")
def sign_out() -> Response:
    return session.sign_out(_go_to(""))


@blueprint.get("/", strict_slashes=False)
def live() -> Response:
    return _live("admin/live.html")


@blueprint.get("/parts/activity")
def activity() -> Response:
    return _live("admin/activity.html")


def _live(template: str) -> Response:
    names = actions.key_names()
    return page(template, live=actions.live(), backends=actions.backends(), names=names)


@blueprint.post("/cancel")
def cancel() -> Response:
    with contextlib.suppress(NotFound):  # it ended by itself, which is as good
        actions.cancel(g.form.get("id", ""))
    return _go_to("")


@blueprint.post("/drain")
def drain() -> Response:
    actions.drain(g.form.get("id", ""), "drained" in g.form)
    return _go_to("")


@blueprint.get("/keys")
def keys() -> Response:
    search = actions.query().get("search", "")
    found = [
        key
        for key in reversed(actions.keys())
        if search.casefold() in f"{key['id']} {key['name']}".casefold()
    ]
    return page("admin/keys.html", keys=found[:_MOST_KEYS], found=len(found), search=search)


@blueprint.route("/keys/new", methods=["GET", "POST"])
def new_key() -> Response:
    if request.method != "POST":
        return page("admin/key.html", key=None, form=KeyChanges().model_dump())
    try:
        return page("admin/issued.html", key=actions.create_key(_key_changes()))
    except InvalidRequest as error:
        return page("admin/key.html", error, key=None, form=g.form)


@blueprint.route("/keys/<key_id>", methods=["GET", "POST"])
def edit_key(key_id: str) -> Response:
    key = actions.one_key(key_id)
    if request.method != "POST":
        return page("admin/key.html", key=key, form=key)
    try:
        actions.change_key(key_id, _key_changes())
    except InvalidRequest as error:
        return page("admin/key.html", error, key=key, form=g.form)
    return _go_to("/keys")


@blueprint.post("/keys/<key_id>/<any(revoke, restore):action>")
def revoke_key(key_id: str, action: str) -> Response:
    actions.change_key(key_id, KeyChanges(revoked=action == "revoke"))
    return _go_to("/keys")


def _key_changes() -> KeyChanges:
    """An empty field removes its limit."""
    form = g.form
    fields = {name: form.get(name) for name in (*_KEY_LIMITS, "priority")} | {
        "name": form.get("name", ""),
        "models": [name.strip() for name in re.findall(r"[^,\s][^,]*", form.get("models", ""))],
        "moderated": "moderated" in form,
        "admin": "admin" in form,
    }
    return validated(KeyChanges, fields)


@blueprint.get("/usage")
def usage() -> Response:
    names = actions.key_names()
    return page("admin/usage.html", usage=actions.usage(), names=names, most_timed=MOST_TIMED)


@blueprint.get("/requests")
def requests() -> Response:
    log, wanted = actions.requests(), actions.query()
    is_first_page = wanted.pop("cursor", None) is None
    return page(
        "admin/requests.html",
        log=log,
        wanted=wanted,
        newest=None if is_first_page else urlencode(wanted),
        older=log["next"] and urlencode(wanted | {"cursor": log["next"]}),
        names=actions.key_names(),
        models=services().cluster.models,
        outcomes=get_args(Outcome),
    )


@blueprint.get("/requests/<request_id>")
def one_request(request_id: str) -> Response:
    row = actions.one_request(request_id)
    return page(
        "admin/request.html",
        row=row,
        turns=_turns(row),
        parameters=_parsed(row["parameters"]),
        headers=_parsed(row["headers"]),
        names=actions.key_names(),
    )


def _turns(row: Json) -> list[tuple[str, str]]:
    """A chat's roles and texts. Empty for any other prompt, and for one that was stored cut."""
    with contextlib.suppress(ValueError, TypeError, LookupError):
        if not row["api"].startswith(("kobold", "ooba", "openai-completions")):
            return [(turn["role"], message_text(turn)) for turn in orjson.loads(row["prompt"])]
    return []


def _parsed(stored: str | None) -> Json:
    try:
        return dict(orjson.loads(stored or "{}"))
    except (ValueError, TypeError):
        return {"cut short": stored}


def _go_to(path: str) -> Response:
    return Response(status=303, headers={"Location": f"{public_origin().root}/admin{path}"})
