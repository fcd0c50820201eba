"""Turns an invite into a key, at `/api/join` and for the page."""

import logging

from flask import Blueprint, Response, request
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from llm_server.database import invites
from llm_server.database.keys import Key
from llm_server.errors import Forbidden, ServerError
from llm_server.routes.description import JSON, Dialect, Error, Operation
from llm_server.routes.http.body import read_object, validated
from llm_server.routes.http.callers import addresses
from llm_server.routes.http.context import json_response, services

blueprint = Blueprint("invites", __name__)


log = logging.getLogger(__name__)


class JoinFields(BaseModel):
    code: str = Field(max_length=200)
    name: str = Field("", max_length=64, description="It gets a number if it is taken.")
    lent: bool = Field(False, description="The member agrees that lenders may read their prompts.")


def usable_invite(code: str) -> invites.Invite:
    """Checks an invite without using it up."""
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
    secret, key = services().database.run(
        invites.join, fields.code.strip(), fields.name, fields.lent
    )
    services().rpc.announce_change()
    log.info("Invite %s gave the key %s.", invite.id, key.id)
    return secret, key


class Joined(TypedDict):
    key: str
    id: str
    name: str
    tier: str | None


@blueprint.post("/join")
def accept() -> Response:
    """Turn an invite into a key, which is shown only this once."""
    secret, key = join(validated(JoinFields, read_object(request.environ, services().settings)))
    response = json_response({"key": secret, "id": key.id, "name": key.name, "tier": key.tier})
    response.headers["Cache-Control"] = "no-store"
    return response


DIALECT = Dialect(
    blueprint,
    {
        "accept": Operation(
            {JSON: Joined},
            (400, 408, 413, 415, 429, 503),
            JoinFields,
            {
                403: (
                    "The invite is spent, expired or revoked, or the address is blocked.",
                    JSON,
                    Error,
                ),
                404: ("The invite is unknown.", JSON, Error),
            },
            {"code": "inv-llm-CODE", "name": "Ann"},
        )
    },
)
