"""An admin's members and keys, as plain data."""

from collections.abc import Iterable, Mapping

from llm_server.accounts.admin_warnings import ONLY_ADMIN, leaves_no_admin, warnings_about
from llm_server.accounts.caller import ANONYMOUS, in_force, known_tier
from llm_server.database import identities
from llm_server.database import members as stored
from llm_server.database.erasure import member_subject
from llm_server.database.keys import (
    Key,
    KeyChanges,
    MemberChanges,
    edit_key,
    issue_key,
    load_keys,
    rotate_key,
)
from llm_server.database.reports import member_report
from llm_server.database.sessions import add_link
from llm_server.database.usage import Totals, key_totals
from llm_server.errors import Forbidden, NotFound
from llm_server.generation import Json
from llm_server.routes.admin.actions import announce, erase, note
from llm_server.routes.http.context import services
from llm_server.routes.http.origin import members_url
from llm_server.text.searching import folded

_FROM_TIERS = ("priority", "daily_tokens", "requests_per_minute", "simultaneous", "models")


def members(search: str = "") -> list[Json]:
    """Every word of `search` must be in a member's name, id, tier, state, rights or origin. Accents
    and letter case do not count. A key finds its member."""
    pasted = services().access.find_key(search.strip()) if search else None
    words = [pasted.member] if pasted else folded(search).split()
    found = [_described(member) | facts for member, facts in services().database.run(member_report)]
    for member in found:
        member["state"] = _with_limits(member)
    return [member for member in found if _matches(member, words)]


def _matches(member: Json, words: list[str]) -> bool:
    facts = (member[name] or "" for name in ("id", "name", "tier", "state", "origin"))
    text = folded(" ".join([*facts, *member["rights"], *member["key_ids"]])) if words else ""
    return all(word in text for word in words)


def _with_limits(member: Json) -> str:
    """A member is "active" only if their request would be served."""
    daily, most = member["in_force"]["daily_tokens"], member["max_uses"]
    if member["state"] != "active":
        return str(member["state"])
    if member["tier"] and member["tier"] not in services().settings.tiers:
        return "tier gone"
    is_spent = (most is not None and member["uses"] >= most) or (
        daily is not None and member["tokens_today"] >= daily and not member["credit"]["balance"]
    )
    return "spent" if is_spent else "active"


def one_member(reference: str) -> Json:
    database = services().database
    ((member, facts),) = database.run(member_report, database.run(stored.find_member, reference).id)
    its_keys = database.run(stored.keys_of, member.id)
    totals = database.run(key_totals, [key.id for key in its_keys], of_members=False)
    shown = _described(member) | facts
    return shown | {
        "state": _with_limits(shown),
        "linked": database.run(identities.linked_names, member.id),
        "keys": [_with_use(key, totals) for key in its_keys],
    }


def change_members(ids: Iterable[str], changes: MemberChanges) -> list[Key]:
    known_tier(changes.tier, services().settings)
    changed = services().database.run(stored.edit_members, list(ids), changes)
    deed = "suspended" if changes.suspended else "changed"
    announce(f"{deed} member {', '.join(member.id for member in changed)}")
    return changed


def change_member(reference: str, changes: MemberChanges) -> Json:
    member_id = services().database.run(stored.find_member, reference).id
    change_members([member_id], changes)
    return one_member(member_id)


def unlink(reference: str) -> Json:
    member = services().database.run(identities.unlink, reference)
    announce(f"unlinked member {member.id}")
    return one_member(member.id)


def erase_member(reference: str) -> Json:
    subject = services().database.run(member_subject, reference)
    return {"id": subject.name, **erase(subject)}


def sign_in_link(reference: str) -> Json:
    if (member := services().database.run(stored.find_member, reference)).is_suspended:
        raise Forbidden(f"The member {member.title} is suspended. Restore them first.")
    code = services().database.run(add_link, member.id)
    note(f"made a link for member {member.id}")
    return {"id": member.id, "name": member.name, "link": f"{members_url()}/join/as/{code}"}


def keys() -> list[Json]:
    database = services().database
    totals = database.run(key_totals, of_members=False)
    return [_with_use(key, totals) for key in database.run(load_keys).values() if key.is_issued]


def _described(key: Key) -> Json:
    """`in_force` has its tier's limits wherever it has none of its own."""
    limits = in_force(key, services().settings).describe()
    return key.describe() | {"in_force": {name: limits[name] for name in _FROM_TIERS}}


def _with_use(key: Key, totals: Mapping[str, Totals]) -> Json:
    return _described(key) | totals.get(key.id, Totals())._asdict()


def key_names() -> dict[str, str]:
    return {key.id: key.full_name for key in services().database.run(load_keys).values()}


def tier_names() -> list[str]:
    return [name for name in services().settings.tiers if name != ANONYMOUS]


def one_key(key_id: str) -> Json:
    database = services().database
    for key in database.run(load_keys).values():
        if key.id == key_id:
            return _with_use(key, database.run(key_totals, [key.id], of_members=False))
    raise NotFound("No key has that id.")


def create_key(changes: KeyChanges) -> Json:
    """This is the only time that the key itself is shown."""
    known_tier(changes.tier, services().settings)
    secret, key = services().database.run(issue_key, changes)
    announce(f"issued key {key.id}")
    return {"token": secret, **_with_use(key, {})}


def change_key(key_id: str, changes: KeyChanges) -> Json:
    known_tier(changes.tier, services().settings)
    key = services().database.run(edit_key, key_id, changes)
    announce(f"{'revoked' if changes.revoked else 'changed'} key {key.id}")
    return one_key(key.id)


def rotate(key_id: str) -> Json:
    secret, key = services().database.run(rotate_key, key_id)
    announce(f"rotated key {key.id}")
    return {"token": secret, **one_key(key.id)}


def warnings(changes: MemberChanges, edited: str = "") -> list[str]:
    every_key = services().database.run(load_keys).values()
    found = warnings_about(
        changes, every_key, edited, services().cluster.served, services().settings
    )
    return [*found, ONLY_ADMIN] if leaves_no_admin(every_key) else found
