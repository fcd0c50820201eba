"""Invites. Only a code's hash is stored, and its start is the invite's id."""

import time
from collections.abc import Collection
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from pydantic import BaseModel, ConfigDict, Field

from llm_server.database.keys import Key, KeyChanges, MemberChanges, issue_key, seconds_of
from llm_server.database.members import (
    add_member,
    edit_members,
    load_members,
    take_turn_to_join,
)
from llm_server.database.tables import invites
from llm_server.errors import Forbidden, InvalidRequest, NotFound
from llm_server.generation import Json
from llm_server.util.redaction import digest, new_invite_code

_ID_LENGTH = 12
_WHY_NOT = {"revoked": "has been revoked", "expired": "has expired", "spent": "has been used up"}

_invite = invites.c


@dataclass(frozen=True)
class Invite:
    id: str
    tier: str | None
    max_uses: int
    uses: int
    expires_at: float | None
    revoked: bool
    created_at: float

    @property
    def state(self) -> str:
        if self.revoked:
            return "revoked"
        if self.uses >= self.max_uses:
            return "spent"
        has_expired = self.expires_at is not None and self.expires_at <= time.time()
        return "expired" if has_expired else "active"

    @property
    def origin(self) -> str:
        """How its members are marked."""
        return f"invite:{self.id}"

    def describe(self, tiers: Collection[str] | None = None) -> Json:
        """With the config's `tiers`, it says if its own is no longer among them."""
        is_gone = self.state == "active" and tiers is not None and self.tier not in (None, *tiers)
        return asdict(self) | {"state": "tier gone" if is_gone else self.state}

    def check(self) -> None:
        if why_not := _WHY_NOT.get(self.state):
            message = f"This invite {why_not}. Ask for a new one."
            raise Forbidden(message, code=f"{self.state}_invite")


class InviteFields(BaseModel):
    model_config = ConfigDict(extra="forbid")

    tier: str | None = Field(None, max_length=64)
    uses: int = Field(1, ge=1, le=1_000_000)
    expires_at: datetime | None = Field(default_factory=lambda: datetime.now(UTC) + timedelta(7))


def add_invite(connection: sa.Connection, fields: InviteFields) -> tuple[str, Invite]:
    """Returns the code, which can never be read again, and its record."""
    code, end = new_invite_code(), fields.expires_at
    if end and seconds_of(end) <= time.time():
        raise InvalidRequest("Expires: that time has passed.", field="expires_at")
    row = {"tier": fields.tier, "max_uses": fields.uses, "uses": 0, "revoked": False}
    times = {"created_at": time.time(), "expires_at": end and seconds_of(end)}
    connection.execute(invites.insert().values(digest=digest(code), **row, **times))
    return code, invite_of(connection, code)


def load_invites(connection: sa.Connection) -> list[Invite]:
    return _select(connection)


def invite_of(connection: sa.Connection, code: str) -> Invite:
    if not (found := _select(connection, _invite.digest == digest(code))):
        message = "This invite is unknown. Check that the whole link was copied."
        raise NotFound(message, code="unknown_invite")
    return found[0]


def revoke_invite(connection: sa.Connection, reference: str) -> Invite:
    """`reference` is its id, its code or its link. Its members stay."""
    by_id = sa.func.substr(_invite.digest, 1, _ID_LENGTH) == reference
    meant = by_id | (_invite.digest == digest(reference.rpartition("/")[2]))
    connection.execute(invites.update().where(meant).values(revoked=True))
    if not (found := _select(connection, meant)):
        raise NotFound("No invite has that id or code.")
    return found[0]


def join(connection: sa.Connection, code: str, name: str, lent: bool = False) -> tuple[str, Key]:
    take_turn_to_join(connection)
    invite = invite_of(connection, code)
    invite.check()
    connection.execute(
        invites.update().where(_invite.digest == digest(code)).values(uses=_invite.uses + 1)
    )
    member = add_member(connection, name, invite.origin, invite.tier)
    edit_members(connection, [member.id], MemberChanges(lent=lent or None))
    return issue_key(connection, KeyChanges(member=member.id), by_member=True)


def suspend_members_of(connection: sa.Connection, invite: Invite) -> list[Key]:
    theirs = [member.id for member in load_members(connection) if member.origin == invite.origin]
    return edit_members(connection, theirs, MemberChanges(suspended=True))


def _select(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Invite]:
    rows = connection.execute(invites.select().where(*conditions).order_by(_invite.created_at))
    return [Invite(hashed[:_ID_LENGTH], *rest) for hashed, *rest in rows]
