"""Sign-ins of admins and members. Only a cookie's hash is stored, so these tables let nobody in."""

import secrets
import time
from typing import NamedTuple

import sqlalchemy as sa

from llm_server.database.keys import Key, end_sessions_of, load_keys, may_administer
from llm_server.database.tables import admin_sessions, identities, member_sessions
from llm_server.errors import NotFound
from llm_server.util.redaction import digest, new_invite_code

SESSION_SECONDS = 7 * 24 * 3600
LINK_SECONDS = 24 * 3600

_admin, _member = admin_sessions.c, member_sessions.c


class MemberSession(NamedTuple):
    member: str
    key_id: str | None  # of the key with which they signed in, if they did


def has_admin(connection: sa.Connection) -> bool:
    return any(map(may_administer, load_keys(connection).values()))


def begin_session(connection: sa.Connection, key_id: str) -> str:
    """Returns the cookie's value."""
    cookie = secrets.token_urlsafe(32)
    _add(connection, admin_sessions, cookie, SESSION_SECONDS, token=key_id)
    return cookie


def session_key(connection: sa.Connection, cookie: str) -> Key | None:
    """Returns the key that signed in, as long as it could still do so."""
    current = (_admin.digest == digest(cookie)) & (_admin.expires_at > time.time())
    if not (key_id := connection.scalar(sa.select(_admin.token).where(current))):
        return None
    for key in load_keys(connection).values():
        if key.id == key_id and may_administer(key):
            return key
    end_sessions_of(connection, [key_id])
    return None


def end_session(connection: sa.Connection, cookie: str) -> None:
    for table in (admin_sessions, member_sessions):
        connection.execute(table.delete().where(table.c.digest == digest(cookie)))


def begin_member_session(connection: sa.Connection, member: str, key_id: str | None = None) -> str:
    cookie = secrets.token_urlsafe(32)
    _add(
        connection,
        member_sessions,
        cookie,
        SESSION_SECONDS,
        member=member,
        token=key_id,
        is_link=False,
    )
    return cookie


def member_session(connection: sa.Connection, cookie: str) -> MemberSession | None:
    query = sa.select(_member.member, _member.token).where(_is_current(cookie, is_link=False))
    row = connection.execute(query).first()
    return MemberSession(*row) if row else None


def add_link(connection: sa.Connection, member: str) -> str:
    """Returns a code that signs the member in once. It replaces their earlier ones."""
    connection.execute(member_sessions.delete().where(_member.member == member, _member.is_link))
    code = new_invite_code()
    _add(connection, member_sessions, code, LINK_SECONDS, member=member, is_link=True)
    return code


def member_of_link(connection: sa.Connection, code: str, spend: bool = False) -> str:
    its_row = _is_current(code, is_link=True)
    member = connection.scalar(sa.select(_member.member).where(its_row))
    if not member or (
        spend and not connection.execute(member_sessions.delete().where(its_row)).rowcount
    ):
        raise NotFound(
            "This link has been used, has expired, or was cut short. Ask the admin for a new one."
        )
    return str(member)


def _is_current(secret: str, is_link: bool) -> sa.ColumnElement[bool]:
    is_its = (_member.digest == digest(secret)) & (_member.is_link == is_link)
    return is_its & (_member.expires_at > time.time())


def _add(
    connection: sa.Connection, table: sa.Table, secret: str, seconds: float, **row: object
) -> None:
    connection.execute(table.delete().where(table.c.expires_at < time.time()))
    times = {"expires_at": time.time() + seconds}
    connection.execute(table.insert(), row | times | {"digest": digest(secret)})


def may_sign_in(connection: sa.Connection, member: str) -> bool:
    """Tells whether the member has a session, a link or an account with the provider."""
    rows = (
        sa.select(table.c.member).where(table.c.member == member)
        for table in (member_sessions, identities)
    )
    return any(connection.scalar(query.limit(1)) for query in rows)
