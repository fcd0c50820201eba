"""API keys. Those that we issue are stored hashed; those put in by hand stay as they were typed."""

import contextlib
import time
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

import sqlalchemy as sa
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from llm_server.config.schema import ungrouped
from llm_server.database.tables import token_auth
from llm_server.errors import NotFound
from llm_server.generation import Json
from llm_server.secrecy import digest, new_key

DEFAULT_PRIORITY = 100
KEYLESS_PRIORITY = 9999
MAX_PRIORITY = 999_999

_HASHED = "sha256:"
_ID_LENGTH = 12
_YEAR_10000 = 253_402_300_800

Limit = Annotated[int, Field(ge=0, le=2**31 - 1), BeforeValidator(ungrouped)]


@dataclass(frozen=True, slots=True)
class Key:
    id: str  # the start of the key's hash, which names it in logs and commands
    name: str
    priority: int
    max_uses: int | None
    daily_tokens: int | None
    requests_per_minute: int | None
    simultaneous: int | None
    models: tuple[str, ...]  # empty for all
    expires_at: float | None
    moderated: bool
    admin: bool
    revoked: bool
    created_at: float | None

    @property
    def state(self) -> str:
        if self.revoked:
            return "revoked"
        expired = self.expires_at is not None and self.expires_at <= time.time()
        return "expired" if expired else "active"

    def describe(self) -> Json:
        return asdict(self) | {"state": self.state}


class KeyChanges(BaseModel):
    """What an admin may set. A field that is left out stays as it is; None removes a limit."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field("", max_length=255)
    priority: int = Field(DEFAULT_PRIORITY, ge=0, le=MAX_PRIORITY)
    max_uses: Limit | None = None
    daily_tokens: Annotated[int, Field(ge=0, le=10**14), BeforeValidator(ungrouped)] | None = None
    requests_per_minute: Limit | None = None
    simultaneous: Limit | None = None
    models: list[str] = Field([], max_length=100)
    expires_at: datetime | None = None
    moderated: bool = True
    admin: bool = False
    revoked: bool = False

    def columns(self) -> Json:
        values = self.model_dump(exclude_unset=True)
        if "models" in values:
            values["models"] = ",".join(self.models)
        if moment := self.expires_at:
            values["expires_at"] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        return values


def load_keys(connection: sa.Connection) -> dict[str, Key]:
    """Every key by its hash. A stored hash that is sent as a key gets hashed again, and fails."""
    return {hashed: _key(hashed, row) for hashed, row in _rows(connection)}


class KeyReader:
    """Follows the table cheaply: ten thousand keys take a third of a second to read afresh."""

    def __init__(self) -> None:
        self._fingerprint: object = None
        self._by_row: dict[tuple[Any, ...], tuple[str, Key]] = {}

    def changed_keys(self, connection: sa.Connection) -> dict[str, Key] | None:
        """As `load_keys`, but None if the table is as it was."""
        if (fingerprint := _fingerprint(connection)) == self._fingerprint:
            return None
        by_row = {}
        for row in _raw_rows(connection):
            known = self._by_row.get(values := tuple(row))
            by_row[values] = known or ((hashed := _hash_of(str(row.token))), _key(hashed, row))
        self._fingerprint, self._by_row = fingerprint, by_row
        return dict(by_row.values())


def _fingerprint(connection: sa.Connection) -> object:
    """It changes with any edit, one made by hand too."""
    columns = [f"QUOTE({column.name})" for column in token_auth.c]
    if connection.dialect.name == "mysql":
        summary = f"COUNT(*), SUM(CRC32(CONCAT({', '.join(columns)})))"
    else:
        summary = f"CAST(GROUP_CONCAT({' || '.join(columns)}) AS BLOB)"
    return hash(tuple(connection.exec_driver_sql(f"SELECT {summary} FROM token_auth").one()))


def issue_key(connection: sa.Connection, changes: KeyChanges) -> tuple[str, Key]:
    """Returns the key itself, which can never be read again, and its record."""
    secret = new_key()
    values = {"priority": DEFAULT_PRIORITY, "created_at": time.time(), **changes.columns()}
    connection.execute(token_auth.insert().values(token=_HASHED + digest(secret), **values))
    return secret, _key(*_find(connection, secret))


def edit_key(connection: sa.Connection, reference: str, changes: KeyChanges) -> Key:
    """`reference` is a key's id, its name if no other has that name, or the key itself."""
    hashed, row = _find(connection, reference)
    if values := changes.columns():
        connection.execute(token_auth.update().where(token_auth.c.token == row.token), values)
    return load_keys(connection)[hashed]


def _rows(connection: sa.Connection) -> list[tuple[str, Any]]:
    return [(_hash_of(str(row.token)), row) for row in _raw_rows(connection)]


def _raw_rows(connection: sa.Connection) -> list[Any]:
    # Untyped, because SQLAlchemy would take the text "false" in a flag for true.
    columns = (sa.column(it.name, sa.types.NullType()) for it in token_auth.c)
    query = sa.select(*columns).select_from(token_auth).order_by(token_auth.c.created_at)
    return [row for row in connection.execute(query).all() if row.token]


def _hash_of(stored: str) -> str:
    return stored.removeprefix(_HASHED) if stored.startswith(_HASHED) else digest(stored.strip())


def _find(connection: sa.Connection, reference: str) -> tuple[str, Any]:
    rows = _rows(connection)
    hashed = digest(reference)
    found = [(h, row) for h, row in rows if reference == h[:_ID_LENGTH] or h == hashed]
    found = found or [(h, row) for h, row in rows if reference and row.name == reference]
    if len(found) > 1:
        ids = ", ".join(h[:_ID_LENGTH] for h, _ in found)
        raise NotFound(f"{len(found)} keys have that name. Use the id: {ids}.")
    if not found:
        raise NotFound("No key has that id or name.")
    return found[0]


def _key(hashed: str, row: Any) -> Key:
    priority = _whole(row.priority, unreadable=KEYLESS_PRIORITY)
    return Key(
        id=hashed[:_ID_LENGTH],
        name=row.name or "",
        priority=KEYLESS_PRIORITY if priority is None else min(priority, MAX_PRIORITY),
        max_uses=_whole(row.max_uses),
        daily_tokens=_whole(row.daily_tokens),
        requests_per_minute=_whole(row.requests_per_minute),
        simultaneous=_whole(row.simultaneous),
        models=tuple(name.strip() for name in (row.models or "").split(",") if name.strip()),
        expires_at=_moment(row.expires_at),
        moderated=_flag(row.moderated, unset=True, unreadable=True),
        admin=_flag(row.admin),
        revoked=_flag(row.revoked, unreadable=True),
        created_at=_moment(row.created_at),
    )


# SQLite lets a hand-made row hold anything. One such row must not hide the others, and a value that
# cannot be read grants the least.


def _whole(value: object, unreadable: int = 0) -> int | None:
    if isinstance(value, int | float):
        return int(min(max(value, 0), 10**14))
    return unreadable if value else None


def _flag(value: object, unset: bool = False, unreadable: bool = False) -> bool:
    if isinstance(value, int):
        return bool(value)
    words = {"true": True, "yes": True, "false": False, "no": False}
    return words.get(str(value).lower(), unreadable) if value else unset


def _moment(value: object) -> float | None:
    if value in (None, ""):
        return None
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            moment = datetime.fromisoformat(value)
            value = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return value if isinstance(value, int | float) and 0 < value < _YEAR_10000 else 0
