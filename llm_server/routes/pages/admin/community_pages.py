"""Invites and blocks."""

from flask import Response, g, request

from llm_server.database.invites import InviteFields
from llm_server.errors import InvalidRequest, NeedsConfirming
from llm_server.routes.admin import actions, community, members
from llm_server.routes.http.body import validated
from llm_server.routes.pages.admin.form_responses import ask, go_to, is_confirmed, reworded
from llm_server.routes.pages.admin.login import blueprint
from llm_server.routes.pages.admin.member_pages import danger_to_admins
from llm_server.routes.pages.idempotency import only_once
from llm_server.routes.pages.rendering import page
from llm_server.util.durations import moment_of


@blueprint.route("/invites", methods=["GET", "POST"])
def invites() -> Response:
    form, error = {"uses": "1", "expires": "7d"}, None
    if request.method == "POST":
        try:
            invite = only_once(g.form, lambda: community.add_invite(_invite_fields()))
            return page("admin/invited.html", invite=invite)
        except InvalidRequest as refusal:
            form, error = g.form, refusal
    listed, tiers = community.invites()[::-1], members.tier_names()
    return page("admin/invites.html", error, invites=listed, tiers=tiers, form=form)


def _invite_fields() -> InviteFields:
    try:
        end = moment_of(g.form.get("expires", "never"))
    except ValueError as problem:
        raise InvalidRequest(f"Expires: {problem}.") from None
    fields = {"tier": g.form.get("tier"), "uses": g.form.get("uses", 1), "expires_at": end}
    return validated(InviteFields, fields)


@blueprint.post("/invites/<invite_id>/revoke")
def revoke_invite(invite_id: str) -> Response:
    if "suspend" not in g.form:
        invite = community.revoke_invite(invite_id)
        return go_to("/invites", f"Revoked invite {invite['id']}. Its members stay.")
    if not is_confirmed():
        danger = (
            f"Invite {invite_id} will be revoked, and all who came through it will be suspended."
        )
        of_admins = danger_to_admins(lambda key: key.origin == f"invite:{invite_id}")
        return ask(f"{danger} {of_admins}", "Suspend them", back="/invites")
    count = len(community.revoke_invite(invite_id, suspend_members=True)["suspended"])
    return go_to("/invites", f"Revoked invite {invite_id}. Members suspended: {count:,}.")


@blueprint.route("/blocks", methods=["GET", "POST"])
def blocks() -> Response:
    form, error = actions.query(), None
    if request.method == "POST":
        fields = {name: g.form[name] for name in ("address", "for") if name in g.form}
        try:
            block = validated(community.BlockFields, fields | {"confirm": is_confirmed()})
            return go_to(
                "/blocks", f"Blocked {community.add_block(block, is_typed=True)['address']}."
            )
        except NeedsConfirming as danger:
            return ask(str(danger), "Block anyway", back="/blocks")
        except InvalidRequest as refusal:
            form, error = g.form, reworded(refusal, {"for": "For"})
    return page("admin/blocks.html", error, blocks=community.blocks()[::-1], form=form)


@blueprint.post("/blocks/remove")
def remove_block() -> Response:
    warning = community.remove_block(address := g.form.get("address", ""))
    return go_to("/blocks", f"Lifted the block of {address}. {warning}".strip())
