"""Backends that an admin has taken out of service, on every node and over restarts."""

import sqlalchemy as sa

from llm_server.database.tables import drained_backends


def load_drained(connection: sa.Connection) -> set[str]:
    return set(connection.scalars(sa.select(drained_backends.c.backend)))


def set_drained(connection: sa.Connection, backend_id: str, drained: bool) -> None:
    connection.execute(drained_backends.delete().where(drained_backends.c.backend == backend_id))
    if drained:
        connection.execute(drained_backends.insert().values(backend=backend_id))
