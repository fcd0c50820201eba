"""Single values that hold for the whole cluster, and over restarts."""

import secrets

import sqlalchemy as sa

from llm_server.database.connection import upsert
from llm_server.database.tables import switches

_USUAL_MESSAGE = "The server is down for maintenance."


def load_maintenance(connection: sa.Connection) -> str | None:
    """The admin's message, while maintenance is on."""
    return _load(connection, "maintenance")


def set_maintenance(connection: sa.Connection, message: str | None) -> None:
    connection.execute(switches.delete().where(switches.c.name == "maintenance"))
    if message is not None:
        value = message.strip() or _USUAL_MESSAGE
        connection.execute(switches.insert().values(name="maintenance", value=value))


def cluster_secret(connection: sa.Connection) -> bytes:
    """Random bytes that all nodes share. The first to ask makes them."""
    if not _load(connection, "secret"):
        row = {"name": "secret", "value": secrets.token_hex(32)}
        upsert(connection, switches, [row], lambda old, _: old)
    return str(_load(connection, "secret")).encode()


def _load(connection: sa.Connection, name: str) -> str | None:
    value: str | None = connection.scalar(
        sa.select(switches.c.value).where(switches.c.name == name)
    )
    return value
