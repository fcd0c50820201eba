"""Forms that have been sent, so that sending one again, to any node, does nothing twice."""

import time

import sqlalchemy as sa

from llm_server.database.tables import switches

_PREFIX = "form:"
_KEPT_SECONDS = 24 * 3600

_form = switches.c  # its value is the time of sending, a space, and its answer once there is one


def claim_form(connection: sa.Connection, digest: str) -> bool:
    """Whether this is the first time that it is sent."""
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
    """Empty while it is being made. None once it is older than `seconds`."""
    value = connection.scalar(sa.select(_form.value).where(_form.name == _name(digest)))
    sent_at, _, answer = (value or "0").partition(" ")
    return bytes.fromhex(answer) if time.time() - int(sent_at) < seconds else None


def _name(digest: str) -> str:
    return f"{_PREFIX}{digest}"[:32]
