"""An admin's invites, blocks and maintenance, as plain data."""

from datetime import datetime
from typing import Annotated

from flask import request
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from llm_server.accounts.admin_warnings import danger_of_blocking, doubt_about_block, still_blocked
from llm_server.accounts.caller import known_tier
from llm_server.database import blocks as stored_blocks
from llm_server.database import invites as stored_invites
from llm_server.database.switches import load_maintenance, set_maintenance
from llm_server.errors import NeedsConfirming
from llm_server.generation import Json
from llm_server.routes.admin.actions import announce, note
from llm_server.routes.http.callers import addresses
from llm_server.routes.http.context import services
from llm_server.routes.http.origin import members_url
from llm_server.util.durations import moment_of


class BlockFields(BaseModel):
    model_config = ConfigDict(extra="forbid")

    address: str = Field(max_length=64)
    ends_at: Annotated[
        datetime | None,
        BeforeValidator(lambda end: moment_of(end) if isinstance(end, str) else end),
    ] = Field(None, validation_alias=AliasChoices("for", "ends_at"))
    confirm: bool = False


class Maintenance(BaseModel):
    model_config = ConfigDict(extra="forbid")

    on: bool = True
    message: str | None = Field(None, max_length=1000)


def invites() -> list[Json]:
    return [
        invite.describe(services().settings.tiers)
        for invite in services().database.run(stored_invites.load_invites)
    ]


def add_invite(fields: stored_invites.InviteFields) -> Json:
    """This is the only time that the invite's code is shown."""
    known_tier(fields.tier, services().settings)
    code, invite = services().database.run(stored_invites.add_invite, fields)
    note(f"made invite {invite.id}")
    return {"code": code, "link": f"{members_url()}/join/{code}", **invite.describe()}


def revoke_invite(invite_id: str, suspend_members: bool = False) -> Json:
    invite = services().database.run(stored_invites.revoke_invite, invite_id)
    note(f"revoked invite {invite.id}")
    if not suspend_members:
        return invite.describe()
    suspended = services().database.run(stored_invites.suspend_members_of, invite)
    announce(f"suspended the members of invite {invite.id}")
    return invite.describe() | {"suspended": [member.id for member in suspended]}


def blocks() -> list[Json]:
    return [block.describe() for block in services().database.run(stored_blocks.load_blocks)]


def add_block(fields: BlockFields, *, is_typed: bool = False) -> Json:
    settings, network = services().settings, stored_blocks.network_of(fields.address)
    own_address = addresses().caller(request.environ, settings).address
    if not fields.confirm and (danger := danger_of_blocking(network, own_address, settings)):
        raise NeedsConfirming(danger, field="confirm")
    block = stored_blocks.new_block(network, fields.ends_at)
    if (
        is_typed
        and not fields.confirm
        and (doubt := doubt_about_block(block, services().access.blocks))
    ):
        raise NeedsConfirming(doubt, field="confirm")
    services().database.run(stored_blocks.add_block, block)
    announce(f"blocked {network}")
    return block.describe()


def remove_block(address: str) -> str:
    """Returns a warning if another block still covers the address."""
    services().database.run(stored_blocks.remove_block, address)
    network = stored_blocks.network_of(address)
    announce(f"lifted the block of {network}")
    remaining = services().database.run(stored_blocks.load_blocks)
    return still_blocked(network, remaining, services().settings)


def maintenance() -> Json:
    message = services().database.run(load_maintenance)
    return {"on": message is not None, "message": message}


def switch_maintenance(wanted: Maintenance) -> Json:
    services().database.run(set_maintenance, (wanted.message or "") if wanted.on else None)
    announce(f"switched maintenance {'on' if wanted.on else 'off'}")
    return maintenance()
