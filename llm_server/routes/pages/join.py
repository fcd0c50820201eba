"""The page that turns an invite into a key. Chat apps prefetch links, so only its form spends."""

import contextlib

from flask import Blueprint, Response

from llm_server.accounts.caller import NO_TIER, Caller
from llm_server.database.members import printable
from llm_server.errors import Forbidden, InvalidRequest, ServerError
from llm_server.generation import Json
from llm_server.routes.general.invites import JoinFields, join, usable_invite
from llm_server.routes.http.body import validated
from llm_server.routes.http.callers import identify
from llm_server.routes.http.context import services
from llm_server.routes.pages.idempotency import only_once
from llm_server.routes.pages.rendering import page
from llm_server.routes.pages.session import read_form, sign_member_in
from llm_server.routes.pages.status import how_to_connect, what_is_logged

blueprint = Blueprint("join", __name__)


@blueprint.get("/join/<code>")
def invitation(code: str, error: ServerError | None = None) -> Response:
    invite = usable_invite(code)
    tier = services().settings.tiers.get(invite.tier or "", NO_TIER)
    return page("join/form.html", error, invite=invite, tier=tier, **what_is_logged())


@blueprint.post("/join/<code>")
def accept(code: str) -> Response:
    form = read_form()
    with contextlib.suppress(Forbidden):  # this form's first click may have used it up
        usable_invite(code)
    if not printable(form.get("name", "")):
        return invitation(code, InvalidRequest("Please give a name."))
    given = {"code": code, "name": form.get("name", ""), "lent": "lent" in form}
    fields = validated(JoinFields, given)
    key, member = only_once(form, lambda: _key(fields)), Caller("", "")
    identify(member, [key["token"]], services())
    response = page("me/new_key.html", key=key, is_welcome=True, **how_to_connect(member))
    return sign_member_in(response, member.key.member, member.key.id) if member.key else response


def _key(fields: JoinFields) -> Json:
    secret, key = join(fields)
    return {"token": secret, "name": key.name}


@blueprint.errorhandler(ServerError)
def refusal(error: ServerError) -> Response:
    return page("join/refused.html", error)
