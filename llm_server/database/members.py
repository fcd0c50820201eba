"""Members: who shares one quota between their keys. keys.py says how they are stored."""

import re
import secrets
import time
from collections.abc import Iterable
from itertools import count

import sqlalchemy as sa

from llm_server.database import keys
from llm_server.database.connection import newer, upsert
from llm_server.database.keys import Key, MemberChanges
from llm_server.database.tables import switches, token_auth
from llm_server.errors import NotFound
from llm_server.util.redaction import without_keys

NO_KEY = "none"  # These stand for callers without a key, so no member may be called so.
NO_KEY_NAME = "(no key)"


def load_members(connection: sa.Connection) -> list[Key]:
    """Returns the record of each member's first key, which is the member's too."""
    return [key for key in keys.load_keys(connection).values() if key.is_first]


def find_member(connection: sa.Connection, reference: str) -> Key:
    """`reference` is a member's name or id, or one of their keys or its id."""
    try:
        key = keys.find_key(connection, reference, by_label=False)
    except NotFound as error:
        raise NotFound(str(error).replace("key", "member")) from None
    return key if key.is_first else keys.find_key(connection, key.member)


def keys_of(connection: sa.Connection, member_id: str) -> list[Key]:
    every_key = keys.load_keys(connection, [member_id]).values()
    return [key for key in every_key if key.member == member_id and key.is_issued]


def edit_member(connection: sa.Connection, reference: str, changes: MemberChanges) -> Key:
    (member,) = edit_members(connection, [find_member(connection, reference).id], changes)
    return member


def edit_members(
    connection: sa.Connection, ids: Iterable[str], changes: MemberChanges
) -> list[Key]:
    values = changes.columns()
    if values.get("suspended") is False:  # If they have left, the next check will say so again.
        values["has_left"] = False
    return keys.update_rows(connection, ids, values)


def add_member(connection: sa.Connection, name: str, origin: str, tier: str | None) -> Key:
    """Adds a newcomer who has no key yet. `origin` says how they came."""
    take_turn_to_join(connection)
    member_id = secrets.token_hex(keys.ID_LENGTH // 2)
    row = {"token": keys.UNISSUED + member_id, "key_id": member_id, "created_at": time.time()}
    row |= {"name": _unused(connection, name), "tier": tier, "origin": origin}
    connection.execute(token_auth.insert().values(priority=keys.DEFAULT_PRIORITY, **row))
    return keys.stored_as(connection, keys.UNISSUED + member_id)


def take_turn_to_join(connection: sa.Connection) -> None:
    """Whoever writes this row holds it until they commit, so they go one by one on every node."""
    row = {"name": "last_join", "value": str(time.time())}
    upsert(connection, switches, [row], newer)


def printable(name: str) -> str:
    """Returns a name or a label as a member has typed it, fit to be stored and shown."""
    characters = (letter if letter.isprintable() else " " for letter in without_keys(name))
    return " ".join("".join(characters).split())[:64]


def _unused(connection: sa.Connection, name: str) -> str:
    """Returns a name that is neither taken nor like an id, which commands would prefer to it."""
    name = printable(name) or "member"
    stored = connection.scalars(sa.select(token_auth.c.name))
    taken = {str(other or "").casefold() for other in stored}
    taken |= {NO_KEY, NO_KEY_NAME, *re.findall(r"^[0-9a-f]{12}$", name.casefold())}
    names = (f"{name}-{number}" if number > 1 else name for number in count(1))
    return next(candidate for candidate in names if candidate.casefold() not in taken)
