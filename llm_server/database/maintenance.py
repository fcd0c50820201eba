"""The maintenance switch, on every node and over restarts."""

import sqlalchemy as sa

from llm_server.database.tables import switches

USUAL_MESSAGE = "The server is down for maintenance."

_ITS_ROW = switches.c.name == "maintenance"


def load_maintenance(connection: sa.Connection) -> str | None:
    """The admin's message, while it is on."""
    message: str | None = connection.scalar(sa.select(switches.c.value).where(_ITS_ROW))
    return message


def set_maintenance(connection: sa.Connection, message: str | None) -> None:
    connection.execute(switches.delete().where(_ITS_ROW))
    if message is not None:
        value = message.strip() or USUAL_MESSAGE
        connection.execute(switches.insert().values(name="maintenance", value=value))
