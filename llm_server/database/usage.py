"""Totals that outlive the request log: by key, model and day, and the recent load."""

import operator
import time
from collections.abc import Callable, Iterable, Sequence
from ipaddress import IPv6Address, IPv6Network
from typing import Any, NamedTuple

import sqlalchemy as sa

from llm_server.config.backend_names import LENT_MARK
from llm_server.database.connection import greater, upsert
from llm_server.database.tables import (
    daily_usage,
    hourly_load,
    prompts,
    token_auth,
    usage_detail,
    visitors,
)
from llm_server.generation import Json

HOUR = 3600
DAY = 24 * HOUR

# All that is read of a row to count it.
USAGE_COLUMNS = (
    *("request_id", "timestamp", "ip", "token", "model"),
    *("charged", "prompt_tokens", "response_tokens", "waived_tokens"),
    *("account", "key_account", "network", "backend", "tier", "end_user"),
    *("shares", "credit_rate", "daily_tokens", "is_free"),
)
ADDRESS_MARK = "@"  # before the address, in the account of a caller without a key

# What usage can be grouped by, and the column that holds it.
GROUPS = {"member": "token", "key": "token", "user": "end_user", "lender": "backend"} | {
    name: name for name in ("model", "day", "tier", "backend", "address")
}
COUNTS = ("requests", "prompt_tokens", "response_tokens", "charged_tokens")  # of a report

_STORED_COUNTS = (*COUNTS[:-1], "waived_tokens")

_KEY_ID_LENGTH = 12
_LENDER = sa.func.substr(usage_detail.c.backend, len(LENT_MARK) + 1, _KEY_ID_LENGTH)


class Totals(NamedTuple):
    uses: int = 0
    tokens_today: int = 0


def day_of(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(timestamp))


def add_usage(connection: sa.Connection, rows: Iterable[Json]) -> None:
    days: dict[tuple[str, ...], list[int]] = {}
    details: dict[tuple[str, ...], list[int]] = {}
    hours: dict[int, list[int]] = {}
    seen: dict[str, float] = {}
    for row in rows:
        if not row["charged"]:
            continue
        at, token = row["timestamp"], row["token"] or ""
        day, count = day_of(at), row.get("requests", 1)
        _add_up(
            days,
            (token, day, row["model"]),
            count,
            *_tokens_of(row),
            count * bool(row.get("is_free")),
        )
        # Each backend is credited with its own tokens, and the last with the request.
        shares = row.get("shares") or [row]
        for share in shares:
            detail = (day, token, *_detail_of(row, share.get("backend")))
            _add_up(details, detail, count * (share is shares[-1]), *_tokens_of(share))
        hour = hours.setdefault(int(at // HOUR * HOUR), [0, 0])
        hour[0] += count
        hour[1] += row["response_tokens"]
        seen[(token and row.get("account")) or token or row["ip"]] = at
    # In order, so that two nodes take their row locks the same way round.
    _add(connection, daily_usage, [(*key, *sums) for key, sums in sorted(days.items())])
    _add(connection, usage_detail, [(*key, *sums) for key, sums in sorted(details.items())])
    _add(connection, hourly_load, [(key, *sums) for key, sums in sorted(hours.items())])
    visits = sorted(seen.items())
    _add(connection, visitors, visits, greater)


def added_up(rows: Iterable[Json]) -> list[Json]:
    """Returns fewer rows with the same usage, each with its number of `requests`."""
    sums: dict[object, Json] = {}
    for row in rows:
        shares = [dict(share) for share in row["shares"] or ()]
        kind = [row[name] for name in ("token", "account", "model", "backend", "tier", "is_free")]
        key = (day_of(row["timestamp"]), *kind, *((it["backend"], it["lender"]) for it in shares))
        if key not in sums:
            sums[key] = {"requests": 1} | row | {"shares": shares, "end_user": None}
            continue
        sums[key]["requests"] += row.get("requests", 1)
        for total, part in zip((sums[key], *sums[key]["shares"]), (row, *shares), strict=True):
            total.update({name: total[name] + part[name] for name in _STORED_COUNTS[1:]})
    return list(sums.values())


def _add_up(sums: dict[tuple[str, ...], list[int]], key: tuple[str, ...], *counts: int) -> None:
    sums[key] = list(map(operator.add, sums.get(key) or [0] * len(counts), counts))


def _tokens_of(counts: Json) -> tuple[int, int, int]:
    return counts["prompt_tokens"], counts["response_tokens"], counts.get("waived_tokens", 0)


def _detail_of(row: Json, backend: str | None) -> tuple[str, ...]:
    """A row from the first release's journal lacks some of these fields."""
    backend = backend or row.get("backend_url") or ""
    tier = row.get("tier") or ("" if row["token"] else "anonymous")
    address = str(row.get("network", row["ip"]))
    return address, row["model"][:255], backend[:255], tier, row.get("end_user") or ""


def _add(
    connection: sa.Connection,
    table: sa.Table,
    rows: Iterable[Sequence[object]],
    merge: Callable[[Any, Any], Any] = operator.add,
) -> None:
    names = table.c.keys()
    upsert(connection, table, [dict(zip(names, row, strict=True)) for row in rows], merge)


def blur_usage(connection: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    detail = usage_detail.c
    named = which & ((detail.address != "") | (detail.end_user != ""))
    kept = (detail.day, detail.token, detail.model, detail.backend, detail.tier)
    sums = (sa.cast(sa.func.sum(detail[name]), sa.BigInteger) for name in _STORED_COUNTS)
    rows = connection.execute(
        sa.select(*kept, *sums).where(named).group_by(*kept).with_for_update()
    ).all()
    if rows:
        connection.execute(usage_detail.delete().where(named))
        _add(connection, usage_detail, [(*row[:2], "", *row[2:5], "", *row[5:]) for row in rows])


def _count(table: sa.Table, name: str) -> sa.ColumnElement[int]:
    if name == "charged_tokens":
        return table.c.prompt_tokens + table.c.response_tokens - table.c.waived_tokens
    return table.c[name]


def key_totals(
    connection: sa.Connection, key_ids: Iterable[str] | None = None, of_members: bool = True
) -> dict[str, Totals]:
    """A member's id is that of their first key. With `of_members` it stands for all their keys."""
    usage, accounts = daily_usage.c, list(key_ids or ())
    further = _further_keys(connection, None if key_ids is None else accounts) if of_members else {}
    is_today = usage.day == day_of(time.time())
    today = sa.case((is_today, _count(daily_usage, "charged_tokens")), else_=0)
    query = sa.select(
        usage.token, sa.func.sum(usage.requests - usage.free_requests), sa.func.sum(today)
    )
    if key_ids is not None:
        query = query.where(usage.token.in_([*accounts, *further]))
    totals: dict[str, Totals] = {}
    for key_id, uses, tokens in connection.execute(query.group_by(usage.token)):
        for account in filter(None, (key_id, further.get(key_id))):
            before = totals.get(account, Totals())
            totals[account] = Totals(before.uses + int(uses), before.tokens_today + int(tokens))
    addresses = [account[1:] for account in accounts if account.startswith(ADDRESS_MARK)]
    return totals | _address_totals(connection, addresses) if addresses else totals


def _further_keys(connection: sa.Connection, members: list[str] | None) -> dict[str, str]:
    """Returns the member of each key that is not its member's first."""
    row = token_auth.c
    theirs = row.member.is_not(None) if members is None else row.member.in_(members)
    return dict(connection.execute(sa.select(row.key_id, row.member).where(theirs)).all())


def ids_of_member(connection: sa.Connection, member: str) -> list[str]:
    return [member, *_further_keys(connection, [member])]


def charged_on(connection: sa.Connection, member: str, day: str) -> int:
    theirs = daily_usage.c.token.in_(ids_of_member(connection, member)) & (daily_usage.c.day == day)
    charged = sa.select(sa.func.sum(_count(daily_usage, "charged_tokens"))).where(theirs)
    return int(connection.scalar(charged) or 0)


def last_days(connection: sa.Connection) -> dict[str, str]:
    """Returns the last day on which each key was used."""
    query = sa.select(daily_usage.c.token, sa.func.max(daily_usage.c.day))
    return dict(connection.execute(query.group_by(daily_usage.c.token)).all())


def _address_totals(connection: sa.Connection, addresses: list[str]) -> dict[str, Totals]:
    """Counts only today, since a caller without a key has no quota of uses."""
    detail = usage_detail.c
    query = sa.select(detail.address, sa.func.sum(_count(usage_detail, "charged_tokens")))
    query = query.where(
        detail.day == day_of(time.time()), detail.token == "", detail.address.in_(addresses)
    )
    found = {
        address: int(tokens)
        for address, tokens in connection.execute(query.group_by(detail.address))
    }
    return {ADDRESS_MARK + address: Totals(0, found.get(address, 0)) for address in addresses}


def last_minute(connection: sa.Connection, key_id: str) -> dict[str, float]:
    row, address = prompts.c, key_id.removeprefix(ADDRESS_MARK)
    network = IPv6Network(address) if "/" in address else None
    whose: sa.ColumnElement[bool] = row.token.in_(ids_of_member(connection, key_id))
    if key_id.startswith(ADDRESS_MARK):
        whose = row.token.is_(None) & (row.ip.contains(":") if network else row.ip == address)
    query = sa.select(row.request_id, row.timestamp, row.ip).where(
        whose, row.timestamp > time.time() - 60, row.charged
    )
    found = connection.execute(query)
    own = (request for request in found if not network or IPv6Address(request.ip) in network)
    return {request.request_id: request.timestamp for request in own}


def usage_report(
    connection: sa.Connection,
    by: Sequence[str],
    since: str = "",
    key_id: str | None = None,
    until: str = "9999",
    member: str | None = None,
) -> list[Json]:
    """Returns totals of the days from `since` to `until`, grouped by any of GROUPS, and in that
    order."""
    table = daily_usage if set(by) <= {"member", "key", "model", "day"} else usage_detail
    further = sa.select(token_auth.c.key_id, token_auth.c.member).where(
        token_auth.c.member.is_not(None)
    )
    of_caller, of_lender = further.subquery(), further.subquery()
    special = {
        "member": sa.func.coalesce(of_caller.c.member, table.c.token),
        "lender": sa.func.coalesce(of_lender.c.member, _LENDER),
    }
    groups = [
        (special[name] if name in special else table.c[GROUPS[name]]).label(name) for name in by
    ]
    sums = [sa.cast(sa.func.sum(_count(table, n)), sa.BigInteger).label(n) for n in COUNTS]
    query = sa.select(*groups, *sums).where(table.c.day.between(since, until))
    if "member" in by or "lender" in by:
        query = query.outerjoin_from(table, of_caller, of_caller.c.key_id == table.c.token)
    if member is not None:
        query = query.where(table.c.token.in_(ids_of_member(connection, member)))
    if key_id is not None:
        query = query.where(table.c.token == key_id)
    if "lender" in by:
        query = query.outerjoin_from(table, of_lender, of_lender.c.key_id == _LENDER)
        query = query.where(
            table.c.backend.startswith(LENT_MARK), special["member"] != special["lender"]
        )
    rows = connection.execute(
        query.group_by(*(group.element for group in groups)).order_by(*groups)
    )
    return [{f"{name}": value for name, value in row.items()} for row in rows.mappings()]


def lent_by(connection: sa.Connection, member: str, since: str) -> dict[str, int]:
    """Returns what this member's GPUs have served for others."""
    rows = [row for row in usage_report(connection, ["lender"], since) if row["lender"] == member]
    return {name: sum(row[name] for row in rows) for name in COUNTS}


def active_users(connection: sa.Connection) -> dict[str, int]:
    now = time.time()
    count = sa.select(sa.func.count()).select_from(visitors)
    return {
        name: connection.scalar(count.where(visitors.c.last_seen > now - seconds)) or 0
        for name, seconds in (("last_5_minutes", 300), ("last_24_hours", DAY))
    }


def forget_old_activity(connection: sa.Connection) -> None:
    before = time.time() - DAY - HOUR
    connection.execute(visitors.delete().where(visitors.c.last_seen < before))
    connection.execute(hourly_load.delete().where(hourly_load.c.hour < before))
