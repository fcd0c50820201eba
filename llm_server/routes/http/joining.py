"""Turns an invite into a key, for the API and for the page."""

import logging

from flask import request
from pydantic import BaseModel, Field

from llm_server.database import invites
from llm_server.database.keys import Key
from llm_server.errors import Forbidden, ServerError
from llm_server.routes.http.callers import addresses
from llm_server.routes.http.context import services
from llm_server.util.redaction import without_keys

log = logging.getLogger(__name__)


class JoinFields(BaseModel):
    code: str = Field(max_length=200)
    name: str = Field("", max_length=64, description="It gets a number if it is taken.")
    lent: bool = Field(False, description="The member agrees that lenders may read their prompts.")


def usable_invite(code: str) -> invites.Invite:
    """Looking spends nothing."""
    try:
        invite = services().database.run(invites.invite_of, code.strip())
        invite.check()
    except ServerError as error:
        network = addresses().caller(request.environ, services().settings).network
        raise services().recorder.rejections.answer_to(network, error) from None
    if invite.tier and invite.tier not in services().settings.tiers:
        message = f"This invite's tier, {invite.tier}, no longer exists. Ask for a new invite."
        raise Forbidden(message, code="unknown_tier")
    return invite


def join(fields: JoinFields) -> tuple[str, Key]:
    invite = usable_invite(fields.code)
    printable = "".join(it if it.isprintable() else " " for it in without_keys(fields.name))
    name = " ".join(printable.split()) or "member"
    secret, key = services().database.run(invites.join, fields.code.strip(), name, fields.lent)
    services().rpc.announce_change()
    log.info("Invite %s gave the key %s.", invite.id, key.id)
    return secret, key
