"""API keys. Those that we issue are stored hashed; those put in by hand stay as they were typed.

A member's name, tier and limits stand in the row of their first key, whose id is theirs too. So a
row that is inserted or edited by hand is a whole member. The row of a further key names its member,
and has only that key's own, tighter limits.
"""

import contextlib
import re
import time
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Annotated, Any

import sqlalchemy as sa
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from llm_server.config.schema import ungrouped
from llm_server.database.tables import admin_sessions, member_sessions, retired_keys, token_auth
from llm_server.errors import InvalidRequest, NotFound
from llm_server.generation import Json
from llm_server.util.redaction import digest, new_key

DEFAULT_PRIORITY = 100
KEYLESS_PRIORITY = 9999
MAX_PRIORITY = 999_999

_HASHED = "sha256:"
ID_LENGTH = 12
UNISSUED = _HASHED + "none-"  # in the row of a member who has no key yet; no key has such a hash
MAX_KEYS = 10  # that one member may have in use

_FEW = 50  # ids that are looked up one by one
_MAX_ROWS = 100  # of one member, revoked keys included
_OF_KEY = (
    "id",
    "label",
    "admin",
    "lender",
    "trusted",
    "user_header",
    "created_at",
    "rotated_at",
    "is_issued",
)
_OF_MEMBER = ("tier", "moderated", "no_log", "lent", "suspended")  # no key has its own
_YEAR_10000 = 253_402_300_800

Limit = Annotated[int, Field(ge=0, le=2**31 - 1), BeforeValidator(ungrouped)]


@dataclass(frozen=True, slots=True)
class OwnLimits:
    """What a further key must keep to, beside its member's limits."""

    priority: int | None = None
    max_uses: int | None = None
    daily_tokens: int | None = None
    requests_per_minute: int | None = None
    simultaneous: int | None = None
    models: tuple[str, ...] = ()
    expires_at: float | None = None

    def in_words(self) -> str:
        day = self.expires_at is not None and time.strftime(
            "%Y-%m-%d", time.gmtime(self.expires_at)
        )
        limits = asdict(self) | {
            "models": ", ".join(self.models) or None,
            "expires_at": day or None,
        }
        given = ((name.replace("_", " "), value) for name, value in limits.items())
        return "; ".join(f"{name} {value}" for name, value in given if value is not None)


@dataclass(frozen=True, slots=True)
class Key:
    """A key, with its member's name, tier, limits and choices."""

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
    member: str = ""  # the member's id
    label: str = ""
    own: OwnLimits | None = None
    origin: str | None = None  # "discord", "oidc", or "invite:" and an invite's id
    suspended: bool = False  # by an admin
    has_left: bool = False  # as the sign-in provider says
    is_issued: bool = True
    trusted: bool = False  # whether the GPUs that it lends count as our own

    @property
    def is_first(self) -> bool:
        return self.member == self.id

    @property
    def is_suspended(self) -> bool:
        return self.suspended or self.has_left

    @property
    def has_expired(self) -> bool:
        ends = (self.expires_at, self.own.expires_at if self.own else None)
        return any(end is not None and end <= time.time() for end in ends)

    @property
    def is_restricted(self) -> bool:
        """Such a key may be in other hands than its member's."""
        return bool(self.own or self.user_header)

    @property
    def rights(self) -> list[str]:
        flags = {"admin": self.admin, "lender": self.lender, "no log": self.no_log}
        flags["trusted"] = self.lender and self.trusted
        return [name for name, is_set in flags.items() if is_set]

    @property
    def state(self) -> str:
        if self.revoked:
            return "revoked"
        return "suspended" if self.is_suspended else "expired" if self.has_expired else "active"

    @property
    def title(self) -> str:
        """The member, as messages name them."""
        return self.name or self.member

    @property
    def short_name(self) -> str:
        return self.label or self.id

    @property
    def full_name(self) -> str:
        return self.name if self.is_first else f"{self.title} ({self.short_name})"

    def at_its_tightest(self) -> "Key":
        """Returns the key with the lesser of its own limits and its member's, for showing."""
        if not (own := self.own):
            return self
        ends = ("max_uses", "daily_tokens", "requests_per_minute", "simultaneous", "expires_at")
        pairs = {name: (getattr(self, name), getattr(own, name)) for name in ends}
        least: Json = {
            name: min((n for n in pair if n is not None), default=None)
            for name, pair in pairs.items()
        }
        priority = max(self.priority, own.priority or 0)
        return replace(self, priority=priority, models=own.models or self.models, **least)

    def describe(self) -> Json:
        fields = {name: getattr(self, name) for name in self.__slots__ if name != "is_issued"}
        return fields | {"own": self.own and asdict(self.own), "state": self.state}


def _users_header(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9-]{1,64}", name):
        raise ValueError("should be a header's name, such as X-OpenWebUI-User-Id")
    if name.lower() in ("authorization", "proxy-authorization", "x-api-key", "cookie"):
        raise ValueError("should not be a header that holds secrets")
    return name


def _all_if_none(models: object) -> object:
    return [] if models is None else models


class MemberChanges(BaseModel):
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
    tier: str | None = Field(None, max_length=64)
    no_log: bool = False
    lent: bool | None = None
    suspended: bool = False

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


class KeyChanges(MemberChanges):
    """On a member's first key, the name and the limits are the member's. On any other, the name is
    its label and the limits are its own."""

    member: str | None = Field(None, exclude=True)  # for whom a new key is, if not for a new member
    label: str = Field("", max_length=64)
    admin: bool = False
    revoked: bool = False
    lender: bool = False
    user_header: Annotated[str, AfterValidator(_users_header)] | None = None
    trusted: bool = False

    def columns(self) -> Json:
        """Trust includes the right to lend, and ends with it."""
        values = super().columns()
        if self.trusted and values.get("lender") is False:
            raise InvalidRequest("A trusted key must be one that may lend.", field="trusted")
        if self.trusted:
            return values | {"lender": True}
        return values | {"trusted": False} if values.get("lender") is False else values


def model_names(text: str | None) -> list[str]:
    return [name for part in (text or "").split(",") if (name := part.strip())]


def seconds_of(moment: datetime) -> float:
    """A time without a zone is UTC."""
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def load_keys(connection: sa.Connection, about: Collection[str] = ()) -> dict[str, Key]:
    """Returns every key by its hash, or at least those of the keys and members in `about`. A stored
    hash that is sent as a key gets hashed again, and fails."""
    return _with_members({hashed: _key(hashed, row) for hashed, row in _rows(connection, about)})


def _with_members(keys: dict[str, Key]) -> dict[str, Key]:
    """Gives each further key what is its member's. One whose member's row is gone is revoked."""
    members = {key.id: key for key in keys.values() if key.is_first}
    for hashed, key in keys.items():
        if not key.is_first:
            priority = key.priority if key.has_own_priority else None
            counts = (key.max_uses, key.daily_tokens, key.requests_per_minute, key.simultaneous)
            own = OwnLimits(priority, *counts, key.models, key.expires_at)
            keys[hashed] = replace(
                members.get(key.member, key),
                **{name: getattr(key, name) for name in _OF_KEY},
                revoked=key.revoked or key.member not in members,
                own=None if own == OwnLimits() else own,
            )
    return keys


class KeyReader:
    """Follows the table cheaply: ten thousand keys take a third of a second to read afresh."""

    def __init__(self) -> None:
        self._version: object = None
        self._fingerprint: object = None
        self._by_row: dict[tuple[Any, ...], tuple[str, Key]] = {}

    def changed_keys(self, connection: sa.Connection) -> dict[str, Key] | None:
        """Returns all keys by hash, with rotated ones as revoked, or None if nothing has
        changed."""
        version = _version_of(connection)
        if (
            version == self._version
            or (fingerprint := _fingerprint(connection)) == self._fingerprint
        ):
            self._version = version
            return None
        by_row = {}
        for row in _raw_rows(connection):
            known = self._by_row.get(values := tuple(row))
            by_row[values] = known or ((hashed := _hash_of(str(row.token))), _key(hashed, row))
        self._version, self._fingerprint, self._by_row = version, fingerprint, by_row
        keys = _with_members(dict(by_row.values()))
        by_id = {key.id: key for key in keys.values()}
        retired = connection.execute(retired_keys.select()).all()
        return {
            old: replace(by_id[key_id], revoked=True) for old, key_id in retired if key_id in by_id
        } | keys


def _version_of(connection: sa.Connection) -> object:
    """SQLite tells a connection whether anything has been written at all, which is cheaper yet."""
    if connection.dialect.name != "sqlite":
        return object()
    counts = ("SELECT total_changes()", "PRAGMA data_version")
    identity = connection.info.setdefault("identity", object())
    return identity, *(connection.exec_driver_sql(count).scalar() for count in counts)


def _fingerprint(connection: sa.Connection) -> object:
    """The fingerprint changes with any edit, even one made by hand."""
    columns = [f"QUOTE({column.name})" for column in token_auth.c]
    if connection.dialect.name == "mysql":
        summary = f"COUNT(*), SUM(CRC32(CONCAT({', '.join(columns)})))"
    else:
        summary = f"CAST(GROUP_CONCAT({' || '.join(columns)}) AS BLOB)"
    return hash(tuple(connection.exec_driver_sql(f"SELECT {summary} FROM token_auth").one()))


def issue_key(
    connection: sa.Connection, changes: KeyChanges, by_member: bool = False
) -> tuple[str, Key]:
    """Returns the key itself, which can never be read again, and its record. Only a key that a
    member makes can become their first, since one from the admin may be meant for other hands."""
    secret, values = new_key(), changes.columns()
    token = _HASHED + digest(secret)
    row = {"token": token, "priority": DEFAULT_PRIORITY, "created_at": time.time()}
    if changes.member is None:
        connection.execute(token_auth.insert().values(row | values))
        return secret, stored_as(connection, token)
    try:
        member_id = find_key(connection, changes.member, by_label=False).member
    except NotFound as error:
        raise NotFound(str(error).replace("key", "member")) from None
    first = _find(connection, member_id)[1]
    # Writing the member's row holds it, so two requests cannot both take the last place.
    _update(connection, first.token, {"key_id": member_id})
    values = _of_further_key(values)
    may_be_first = by_member and first.token.startswith(UNISSUED)
    if may_be_first and _update(connection, first.token, values | {"token": token}):
        return secret, stored_as(connection, token)
    _check_room(connection, member_id)
    row |= {"member": member_id, "key_id": digest(secret)[:ID_LENGTH]}
    connection.execute(token_auth.insert().values(row | values))
    return secret, find_key(connection, secret)


def _check_room(connection: sa.Connection, member_id: str) -> None:
    rows = _raw_rows(
        connection, (token_auth.c.member == member_id) | (token_auth.c.key_id == member_id)
    )
    its = [_key(_hash_of(str(row.token)), row) for row in rows]
    if sum(key.is_issued and not key.revoked for key in its) >= MAX_KEYS:
        raise InvalidRequest(f"A member may have {MAX_KEYS} keys. Revoke one first.")
    if len(its) >= _MAX_ROWS:
        raise InvalidRequest(f"This member has had {_MAX_ROWS} keys. Rotate one instead.")


def _of_further_key(values: Json) -> Json:
    if name := next((name for name in _OF_MEMBER if name in values), None):
        advice = "Change the member, or give this key limits of its own."
        raise InvalidRequest(
            f"The field {name} holds for all of a member's keys. {advice}", field=name
        )
    return {"label": values.pop("name")[:64], **values} if "name" in values else values


def edit_key(connection: sa.Connection, reference: str, changes: KeyChanges) -> Key:
    """`reference` is a key's id, the key itself, its member's name or else its label."""
    if changes.member is not None:
        raise InvalidRequest("A key cannot move to another member.", field="member")
    key, values = find_key(connection, reference), changes.columns()
    if not key.is_first:
        values = _of_further_key(values)
    if changes.revoked and not key.is_issued:
        raise InvalidRequest(f"Name one of {key.title}'s keys by its id, or suspend the member.")
    if key.revoked and values.get("revoked") is False and not key.is_first:
        _check_room(connection, key.member)
    return update_rows(connection, [key.id], values)[0]


def update_rows(connection: sa.Connection, ids: Iterable[str], values: Json) -> list[Key]:
    """Changes the rows of these keys or members, and returns their new records."""
    before = load_keys(connection, wanted := set(ids))
    for hashed, row in _rows(connection, wanted) if values else ():
        if _id_of(hashed, row) in wanted:
            _update(connection, row.token, values)
    after = load_keys(connection, wanted)
    # Sign-ins end now, so that restoring a key or a member restores no cookie.
    pairs = [(before.get(hashed, key), key) for hashed, key in after.items()]
    pairs = [(old, new) for old, new in pairs if not wanted.isdisjoint((new.id, new.member))]
    ended = [new.id for old, new in pairs if {old.state, new.state} != {"active"}]
    suspended = [new.member for _, new in pairs if new.is_suspended]
    end_sessions_of(connection, ended, suspended)
    demoted = [new.id for old, new in pairs if not (old.admin and new.admin)]
    connection.execute(admin_sessions.delete().where(admin_sessions.c.token.in_(demoted)))
    return [new for _, new in pairs if new.id in wanted]


def update_if_changed(connection: sa.Connection, member_id: str, values: Json) -> bool:
    """This reads one row unless something has changed, for a member that has a `key_id`."""
    stored = sa.select(*(token_auth.c[name] for name in values))
    row = connection.execute(stored.where(token_auth.c.key_id == member_id)).first()
    if row and all(
        (old or None) == (new or None) for old, new in zip(row, values.values(), strict=True)
    ):
        return False
    return bool(update_rows(connection, [member_id], values | {"key_id": member_id}))


def _update(connection: sa.Connection, token: str, values: Json) -> bool:
    its_row = token_auth.update().where(token_auth.c.token == token)
    return bool(connection.execute(its_row.values(values)).rowcount)


def may_administer(key: Key) -> bool:
    return key.admin and key.state == "active"


def end_sessions_of(
    connection: sa.Connection, key_ids: list[str], members: Iterable[str] = (), keep: str = ""
) -> None:
    """Ends the sign-ins with these keys and all of these members, but for the cookie `keep`."""
    session = member_sessions.c
    connection.execute(admin_sessions.delete().where(admin_sessions.c.token.in_(key_ids)))
    theirs = session.token.in_(key_ids) | session.member.in_(list(members))
    connection.execute(member_sessions.delete().where(theirs, session.digest != digest(keep)))


def find_key(connection: sa.Connection, reference: str, by_label: bool = True) -> Key:
    key = _key(*(found := _find(connection, reference, by_label)))
    return key if key.is_first else load_keys(connection, [key.member])[found[0]]


def rotate_key(connection: sa.Connection, reference: str, keep: str = "") -> tuple[str, Key]:
    """The key's id, limits and history stay. Whoever signed in with the old one is signed out,
    unless their cookie is `keep`."""
    hashed, row = _find(connection, reference)
    secret, key_id = new_key(), _id_of(hashed, row)
    values = {"token": _HASHED + digest(secret), "key_id": key_id, "rotated_at": time.time()}
    if not _update(connection, row.token, values):
        raise NotFound("That key has just been rotated by someone else.")
    connection.execute(retired_keys.delete().where(retired_keys.c.digest == hashed))
    connection.execute(retired_keys.insert().values(digest=hashed, key_id=key_id))
    end_sessions_of(connection, [key_id], keep=keep)
    return secret, find_key(connection, key_id)


def stored_as(connection: sa.Connection, token: str) -> Key:
    """Returns the record of a member's first key."""
    (row,) = _raw_rows(connection, token_auth.c.token == token)
    return _key(_hash_of(str(token)), row)


def _rows(connection: sa.Connection, about: Collection[str] = ()) -> list[tuple[str, Any]]:
    """The id of a key that was inserted by hand is not stored, so those are always read."""
    key = token_auth.c
    starts = (key.token.startswith(_HASHED + it, autoescape=True) for it in about)
    theirs = sa.or_(
        key.key_id.in_(about), key.member.in_(about), ~key.token.startswith(_HASHED), *starts
    )
    rows = _raw_rows(connection, theirs if 0 < len(about) <= _FEW else sa.true())
    if about and (members := {row.member for row in rows if row.member} - {*about}):
        return _rows(connection, {*about, *members})
    return [(_hash_of(str(row.token)), row) for row in rows]


def _raw_rows(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> list[Any]:
    # Untyped, because SQLAlchemy would take the text "false" in a flag for true.
    columns = (sa.column(column.name, sa.types.NullType()) for column in token_auth.c)
    query = sa.select(*columns).select_from(token_auth).where(*conditions)
    query = query.order_by(token_auth.c.created_at)
    return [row for row in connection.execute(query).all() if row.token]


def _hash_of(stored: str) -> str:
    return stored.removeprefix(_HASHED) if stored.startswith(_HASHED) else digest(stored.strip())


def _find(connection: sa.Connection, reference: str, by_label: bool = True) -> tuple[str, Any]:
    hashed, name = digest(reference), reference.casefold()
    rows = _rows(connection, [reference, hashed[:ID_LENGTH]])
    if not (found := [(h, row) for h, row in rows if reference == _id_of(h, row) or h == hashed]):
        rows = _rows(connection)
        alike = [(h, row) for h, row in rows if row.name and str(row.name).casefold() == name]
        named = [(h, row) for h, row in alike if row.name == reference] or alike
        labelled = [(h, row) for h, row in rows if row.label and str(row.label).casefold() == name]
        found = list(dict(named + labelled * by_label).items())
    if len(found) > 1:
        ids = ", ".join(_id_of(*match) for match in found)
        raise NotFound(f"{len(found)} keys have that name. Use the id: {ids}.")
    if not found:
        raise NotFound("No key has that id or name.")
    return found[0]


def _id_of(hashed: str, row: Any) -> str:
    return str(row.key_id or hashed[:ID_LENGTH])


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
        trusted=_flag(row.trusted),
        lent=None if row.lent is None else _flag(row.lent),
        member=str(row.member or _id_of(hashed, row)),
        label=str(row.label or ""),
        origin=row.origin,
        suspended=_flag(row.suspended, unreadable=True),
        has_left=_flag(row.has_left, unreadable=True),
        is_issued=not str(row.token).startswith(UNISSUED),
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
