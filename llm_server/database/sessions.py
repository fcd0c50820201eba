"""Admins' sign-ins. Only a cookie's hash is stored, so reading this table lets nobody in."""

import secrets
import time

import sqlalchemy as sa

from llm_server.database.keys import Key, end_sessions_of, load_keys, may_administer
from llm_server.database.tables import admin_sessions
from llm_server.util.redaction import digest

SESSION_SECONDS = 7 * 24 * 3600

_session = admin_sessions.c


def has_admin(connection: sa.Connection) -> bool:
    return any(map(may_administer, load_keys(connection).values()))


def begin_session(connection: sa.Connection, key_id: str) -> str:
    """Returns the cookie's value."""
    cookie, now = secrets.token_urlsafe(32), time.time()
    connection.execute(admin_sessions.delete().where(_session.expires_at < now))
    row = {"digest": digest(cookie), "token": key_id, "expires_at": now + SESSION_SECONDS}
    connection.execute(admin_sessions.insert(), row)
    return cookie


def session_key(connection: sa.Connection, cookie: str) -> Key | None:
    """Returns the key that signed in, as long as it could still do so."""
    current = (_session.digest == digest(cookie)) & (_session.expires_at > time.time())
    if not (key_id := connection.scalar(sa.select(_session.token).where(current))):
        return None
    for key in load_keys(connection).values():
        if key.id == key_id and may_administer(key):
            return key
    end_sessions_of(connection, key_id)
    return None


def end_session(connection: sa.Connection, cookie: str) -> None:
    connection.execute(admin_sessions.delete().where(_session.digest == digest(cookie)))
