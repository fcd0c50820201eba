"""API keys. Those that we issue are stored hashed; those put in by hand stay as they were typed."""

import contextlib
import re
import time
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Annotated, Any

import sqlalchemy as sa
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from llm_server.config.schema import ungrouped
from llm_server.database.tables import admin_sessions, retired_keys, token_auth
from llm_server.errors import NotFound
from llm_server.generation import Json
from llm_server.util.redaction import digest, new_key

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
    tier: str | None = None
    has_own_priority: bool = True  # if not, its tier's counts
    no_log: bool = False
    user_header: str | None = None
    rotated_at: float | None = None
    lender: bool = False
    lent: bool | None = None  # whether lenders may read its prompts; None leaves that to its tier

    @property
    def state(self) -> str:
        if self.revoked:
            return "revoked"
        expired = self.expires_at is not None and self.expires_at <= time.time()
        return "expired" if expired else "active"

    def describe(self) -> Json:
        return asdict(self) | {"state": self.state}


def _users_header(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9-]{1,64}", name):
        raise ValueError("should be a header's name, such as X-OpenWebUI-User-Id")
    if name.lower() in ("authorization", "proxy-authorization", "x-api-key", "cookie"):
        raise ValueError("should not be a header that holds secrets")
    return name


def _all_if_none(models: object) -> object:
    return [] if models is None else models


class KeyChanges(BaseModel):
    """What an admin may set. A field that is left out stays as it is; None removes a limit."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field("", max_length=255)
    priority: int | None = Field(DEFAULT_PRIORITY, ge=0, le=MAX_PRIORITY)  # None: the tier's
    max_uses: Limit | None = None
    daily_tokens: Annotated[int, Field(ge=0, le=10**14), BeforeValidator(ungrouped)] | None = None
    requests_per_minute: Limit | None = None
    simultaneous: Limit | None = None
    models: Annotated[list[str], BeforeValidator(_all_if_none)] = Field([], max_length=100)
    expires_at: datetime | None = None
    moderated: bool = True
    admin: bool = False
    revoked: bool = False
    tier: str | None = Field(None, max_length=64)
    no_log: bool = False
    lender: bool = False
    lent: bool | None = None
    user_header: Annotated[str, AfterValidator(_users_header)] | None = None

    def columns(self) -> Json:
        values = self.model_dump(exclude_unset=True)
        if "priority" in values:
            values["priority_given"] = self.priority is not None
            values["priority"] = DEFAULT_PRIORITY if self.priority is None else self.priority
        if "models" in values:
            values["models"] = ",".join(self.models)
        if moment := self.expires_at:
            values["expires_at"] = seconds_of(moment)
        return values


def model_names(text: str | None) -> list[str]:
    return [name for part in (text or "").split(",") if (name := part.strip())]


def seconds_of(moment: datetime) -> float:
    """A time without a zone is UTC."""
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def load_keys(connection: sa.Connection) -> dict[str, Key]:
    """Returns every key by its hash. A stored hash that is sent as a key gets hashed again, and
    fails."""
    return {hashed: _key(hashed, row) for hashed, row in _rows(connection)}


class KeyReader:
    """Follows the table cheaply: ten thousand keys take a third of a second to read afresh."""

    def __init__(self) -> None:
        self._fingerprint: object = None
        self._by_row: dict[tuple[Any, ...], tuple[str, Key]] = {}

    def changed_keys(self, connection: sa.Connection) -> dict[str, Key] | None:
        """Returns all keys by hash, with rotated ones as revoked, or None if nothing has
        changed."""
        if (fingerprint := _fingerprint(connection)) == self._fingerprint:
            return None
        by_row = {}
        for row in _raw_rows(connection):
            known = self._by_row.get(values := tuple(row))
            by_row[values] = known or ((hashed := _hash_of(str(row.token))), _key(hashed, row))
        self._fingerprint, self._by_row = fingerprint, by_row
        keys = dict(by_row.values())
        by_id = {key.id: key for key in keys.values()}
        retired = connection.execute(retired_keys.select()).all()
        return {
            old: replace(by_id[key_id], revoked=True) for old, key_id in retired if key_id in by_id
        } | keys


def _fingerprint(connection: sa.Connection) -> object:
    """The fingerprint changes with any edit, even one made by hand."""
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
    return secret, _stored_as(connection, _HASHED + digest(secret))


def edit_key(connection: sa.Connection, reference: str, changes: KeyChanges) -> Key:
    """`reference` is a key's id, its name if no other has that name, or the key itself."""
    hashed, row = _find(connection, reference)
    if values := changes.columns():
        connection.execute(token_auth.update().where(token_auth.c.token == row.token), values)
    key = _stored_as(connection, row.token)
    if not (may_administer(_key(hashed, row)) and may_administer(key)):
        end_sessions_of(connection, key.id)  # now, so that restoring the key restores no cookie
    return key


def may_administer(key: Key) -> bool:
    return key.admin and key.state == "active"


def end_sessions_of(connection: sa.Connection, key_id: str) -> None:
    connection.execute(admin_sessions.delete().where(admin_sessions.c.token == key_id))


def find_key(connection: sa.Connection, reference: str) -> Key:
    return _key(*_find(connection, reference))


def rotate_key(connection: sa.Connection, reference: str) -> tuple[str, Key]:
    """The key's id, limits and history stay. Whoever signed in with the old one is signed out."""
    hashed, row = _find(connection, reference)
    secret, key_id = new_key(), _id_of(hashed, row)
    values = {"token": _HASHED + digest(secret), "key_id": key_id, "rotated_at": time.time()}
    its_row = token_auth.update().where(token_auth.c.token == row.token)
    if not connection.execute(its_row.values(values)).rowcount:
        raise NotFound("That key has just been rotated by someone else.")
    connection.execute(retired_keys.delete().where(retired_keys.c.digest == hashed))
    connection.execute(retired_keys.insert().values(digest=hashed, key_id=key_id))
    end_sessions_of(connection, key_id)
    return secret, _stored_as(connection, _HASHED + digest(secret))


def _stored_as(connection: sa.Connection, token: str) -> Key:
    (row,) = _raw_rows(connection, token_auth.c.token == token)
    return _key(_hash_of(str(token)), row)


def _rows(connection: sa.Connection) -> list[tuple[str, Any]]:
    return [(_hash_of(str(row.token)), row) for row in _raw_rows(connection)]


def _raw_rows(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Any]:
    # Untyped, because SQLAlchemy would take the text "false" in a flag for true.
    columns = (sa.column(column.name, sa.types.NullType()) for column in token_auth.c)
    query = sa.select(*columns).select_from(token_auth).where(*conditions)
    query = query.order_by(token_auth.c.created_at)
    return [row for row in connection.execute(query).all() if row.token]


def _hash_of(stored: str) -> str:
    return stored.removeprefix(_HASHED) if stored.startswith(_HASHED) else digest(stored.strip())


def _find(connection: sa.Connection, reference: str) -> tuple[str, Any]:
    rows = _rows(connection)
    hashed = digest(reference)
    found = [(h, row) for h, row in rows if reference == _id_of(h, row) or h == hashed]
    name = reference.casefold()
    alike = [(h, row) for h, row in rows if row.name and str(row.name).casefold() == name]
    found = found or [(h, row) for h, row in alike if row.name == reference] or alike
    if len(found) > 1:
        ids = ", ".join(_id_of(*match) for match in found)
        raise NotFound(f"{len(found)} keys have that name. Use the id: {ids}.")
    if not found:
        raise NotFound("No key has that id or name.")
    return found[0]


def _id_of(hashed: str, row: Any) -> str:
    return str(row.key_id or hashed[:_ID_LENGTH])


def _key(hashed: str, row: Any) -> Key:
    priority = _whole(row.priority, unreadable=KEYLESS_PRIORITY)
    is_ours = row.created_at or row.priority_given is not None
    usual = DEFAULT_PRIORITY if is_ours else KEYLESS_PRIORITY  # which nobody need have chosen
    return Key(
        id=_id_of(hashed, row),
        name=row.name or "",
        priority=KEYLESS_PRIORITY if priority is None else min(priority, MAX_PRIORITY),
        max_uses=_whole(row.max_uses),
        daily_tokens=_whole(row.daily_tokens),
        requests_per_minute=_whole(row.requests_per_minute),
        simultaneous=_whole(row.simultaneous),
        models=tuple(model_names(row.models)),
        expires_at=_moment(row.expires_at),
        moderated=_flag(row.moderated, unset=True, unreadable=True),
        admin=_flag(row.admin),
        revoked=_flag(row.revoked, unreadable=True),
        created_at=_moment(row.created_at),
        tier=str(row.tier) if row.tier else None,
        has_own_priority=_flag(row.priority_given) or priority not in (None, usual),
        no_log=_flag(row.no_log, unreadable=True),
        user_header=str(row.user_header) if row.user_header else None,
        rotated_at=_moment(row.rotated_at),
        lender=_flag(row.lender),
        lent=None if row.lent is None else _flag(row.lent),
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
            value = seconds_of(datetime.fromisoformat(value))
    return value if isinstance(value, int | float) and 0 < value < _YEAR_10000 else 0
