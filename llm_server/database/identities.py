"""Who each member is to the sign-in provider, and when that is to be checked again."""

import time
from typing import NamedTuple

import sqlalchemy as sa

from llm_server.database import keys, members
from llm_server.database.keys import Key
from llm_server.database.tables import identities
from llm_server.errors import Forbidden
from llm_server.util.redaction import digest

_identity = identities.c


class Identity(NamedTuple):
    id: str  # a hash of the provider's address and of its id for the person
    provider: str
    member: str
    name: str  # only for showing
    tier: str | None  # that the provider last gave; None while it gives none
    tokens: str  # encrypted
    confirmed_at: float
    check_at: float


def identity_id(provider: str, subject: str) -> str:
    return digest(f"{provider} {subject}")


def identity_of(connection: sa.Connection, provider: str, member: str) -> Identity | None:
    return _first(connection, _identity.provider == provider, _identity.member == member)


def sign_in(connection: sa.Connection, seen: Identity, origin: str) -> Key:
    """Returns the person's member, who may be new. If `seen` names one, the two are linked."""
    members.take_turn_to_join(connection)
    known = _first(connection, _identity.id == seen.id)
    theirs = keys.load_keys(
        connection, [seen.member or seen.id, *([known.member] if known else [])]
    )
    by_id = {key.id: key for key in theirs.values() if key.is_first}
    known = known if known and known.member in by_id else None  # Its row may be deleted by hand.
    if seen.member and known and known.member != seen.member:
        raise Forbidden("That account already belongs to another member here. Sign out to use it.")
    if seen.member and not known and identity_of(connection, seen.provider, seen.member):
        raise Forbidden("You have already linked another account.")
    member = by_id.get(known.member if known else seen.member)
    member = member or members.add_member(connection, seen.name, origin, seen.tier)
    connection.execute(identities.delete().where(_identity.id == seen.id))
    earlier = seen._replace(member=member.id, tier=known and known.tier)
    connection.execute(identities.insert(), earlier._asdict())
    note_tier(connection, earlier, seen.tier)
    return keys.find_key(connection, member.id)


def linked_names(connection: sa.Connection, member: str) -> list[str]:
    return list(connection.scalars(sa.select(_identity.name).where(_identity.member == member)))


def unlink(connection: sa.Connection, reference: str) -> Key:
    """Ends the member's sign-ins too, since whoever linked the account may not be them."""
    member = members.find_member(connection, reference)
    connection.execute(identities.delete().where(_identity.member == member.id))
    keys.end_sessions_of(connection, [], [member.id])
    return keys.update_rows(connection, [member.id], {"has_left": False})[0]


def note_tier(connection: sa.Connection, identity: Identity, tier: str | None) -> bool:
    """Records what the provider has just said, and returns whether the member has changed. A tier
    that the admin has chosen stands until the provider gives another."""
    values: dict[str, object] = {"confirmed_at": time.time()} | ({"tier": tier} if tier else {})
    connection.execute(identities.update().where(_identity.id == identity.id).values(values))
    changes: dict[str, object] = {"has_left": tier is None}
    if tier and tier != identity.tier:
        changes["tier"] = tier
    return keys.update_if_changed(connection, identity.member, changes)


def refuse(connection: sa.Connection, identity_id: str) -> bool:
    """Suspends the member of a person who has just been refused. Returns whether that is new."""
    known = _first(connection, _identity.id == identity_id)
    return bool(known and note_tier(connection, known, None))


def take_due(connection: sa.Connection, provider: str, interval: float) -> Identity | None:
    """Returns one that is to be checked now, which no other process then gets."""
    now = time.time()
    due = _first(connection, _identity.provider == provider, _identity.check_at <= now)
    if not due:
        return None
    is_untaken = (_identity.id == due.id) & (_identity.check_at <= now)
    taken = connection.execute(
        identities.update().where(is_untaken).values(check_at=now + interval)
    )
    return due if taken.rowcount else None


def update_identity(connection: sa.Connection, identity: Identity, /, **values: object) -> None:
    connection.execute(identities.update().where(_identity.id == identity.id).values(values))


def _first(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> Identity | None:
    query = identities.select().where(*conditions).order_by(_identity.check_at).limit(1)
    row = connection.execute(query).first()
    return Identity(*row) if row else None
