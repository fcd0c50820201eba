"""What holds for the whole cluster and over restarts: maintenance, drains, a shared secret,
and the forms that have been sent, so that sending one again does nothing twice.
"""

import secrets
import time
from collections.abc import Collection, Mapping

import sqlalchemy as sa

from llm_server.database.connection import upsert
from llm_server.database.tables import drained_backends, switches

_USUAL_MESSAGE = "The server is down for maintenance."


def load_maintenance(connection: sa.Connection) -> str | None:
    """Returns the admin's message, while maintenance is on."""
    return _load(connection, "maintenance")


def set_maintenance(connection: sa.Connection, message: str | None) -> None:
    connection.execute(switches.delete().where(switches.c.name == "maintenance"))
    if message is not None:
        value = message.strip() or _USUAL_MESSAGE
        connection.execute(switches.insert().values(name="maintenance", value=value))


def load_drained(connection: sa.Connection) -> dict[str, str]:
    """Returns the address of each drained backend, by its id."""
    return {
        name: address or name for name, address in connection.execute(drained_backends.select())
    }


def set_drained(connection: sa.Connection, ids: Collection[str], now: Mapping[str, str]) -> None:
    """Replaces the drains under `ids` with `now`, which is as `load_drained` returns it."""
    connection.execute(
        drained_backends.delete().where(drained_backends.c.backend.in_([*ids, *now]))
    )
    for name, address in now.items():
        connection.execute(drained_backends.insert().values(backend=name, address=address))


def cluster_secret(connection: sa.Connection) -> bytes:
    """Returns random bytes that all nodes share. The first to ask makes them."""
    if not _load(connection, "secret"):
        row = {"name": "secret", "value": secrets.token_hex(32)}
        upsert(connection, switches, [row], lambda old, _: old)
    return str(_load(connection, "secret")).encode()


def _load(connection: sa.Connection, name: str) -> str | None:
    query = sa.select(switches.c.value).where(switches.c.name == name)
    value: str | None = connection.scalar(query)
    return value


_PREFIX = "form:"
_KEPT_SECONDS = 24 * 3600

_form = switches.c  # its value is the time of sending, a space, and its answer once there is one


def claim_form(connection: sa.Connection, digest: str) -> bool:
    """Tells whether this is the first time that it is sent."""
    now = int(time.time())
    old = _form.name.startswith(_PREFIX) & (_form.value < str(now - _KEPT_SECONDS))
    connection.execute(switches.delete().where(old))
    insert = switches.insert().values(name=_name(digest), value=f"{now} ")
    insert = insert.prefix_with("OR IGNORE", dialect="sqlite")
    return bool(connection.execute(insert.prefix_with("IGNORE", dialect="mysql")).rowcount)


def release_form(connection: sa.Connection, digest: str) -> None:
    connection.execute(switches.delete().where(_form.name == _name(digest)))


def keep_answer(connection: sa.Connection, digest: str, answer: bytes) -> None:
    value = f"{int(time.time())} {answer.hex()}"
    connection.execute(switches.update().where(_form.name == _name(digest)).values(value=value))


def load_answer(connection: sa.Connection, digest: str, seconds: float) -> bytes | None:
    """Returns empty bytes while the answer is being made, and None once it is too old."""
    value = connection.scalar(sa.select(_form.value).where(_form.name == _name(digest)))
    sent_at, _, answer = (value or "0").partition(" ")
    return bytes.fromhex(answer) if time.time() - int(sent_at) < seconds else None


def _name(digest: str) -> str:
    return f"{_PREFIX}{digest}"[:32]
