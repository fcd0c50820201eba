"""What lenders have earned, and what they have drawn once their daily tokens were spent.

It changes in the same transaction as the rows that cause it, so each counts once. A member has a
row for each GPU, where `confirmed` is what it had earned at its last check and `spent` what it has
forfeited, and one with no backend, where `spent` is what they have drawn. Every figure only grows.
"""

import operator
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from llm_server.database.connection import upsert
from llm_server.database.tables import credits
from llm_server.database.usage import charged_on, day_of
from llm_server.generation import Json

_credit = credits.c


class Credit(NamedTuple):
    earned: int = 0
    spent: int = 0

    @property
    def balance(self) -> int:
        """The last request may overdraw it. Later earnings then pay that back first."""
        return max(self.earned - self.spent, 0)

    def describe(self) -> dict[str, int]:
        return self._asdict() | {"balance": self.balance}


def credits_of(
    connection: sa.Connection, members: Collection[str] | None = None
) -> dict[str, Credit]:
    query = sa.select(_credit.member, sa.func.sum(_credit.earned), sa.func.sum(_credit.spent))
    query = query if members is None else query.where(_credit.member.in_(members))
    rows = connection.execute(query.group_by(_credit.member))
    return {member: Credit(int(earned), int(spent)) for member, earned, spent in rows}


def credit_of(connection: sa.Connection, member: str) -> Credit:
    return credits_of(connection, [member]).get(member, Credit())


def lenders_in(row: Json) -> list[str]:
    return [share["lender"] for share in row.get("shares") or () if share["lender"]]


def add_credit(connection: sa.Connection, rows: Sequence[Json]) -> None:
    """This must come before the rows' usage is added."""
    if not (
        rows := [row for row in rows if row["charged"] and row.get("daily_tokens") is not None]
    ):
        return
    # The lock makes another node's rows of the same member wait until ours are in the usage.
    theirs = (_credit.backend == "") & _credit.member.in_({row["account"] for row in rows})
    drawers = set(connection.scalars(sa.select(_credit.member).where(theirs).with_for_update()))
    charged: dict[tuple[str, str], int] = {}
    earned, spent = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for row in rows:
        charge, drawn, day = _charge(row), 0, (row["account"], day_of(row["timestamp"]))
        if row["account"] in drawers:
            charged[day] = (
                charged[day] if day in charged else charged_on(connection, *day)
            ) + charge
            drawn = min(max(charged[day] - row["daily_tokens"], 0), charge)
            spent[row["account"], ""] += drawn
        for share in row.get("shares") or ():
            if share["lender"] and (rate := row["credit_rate"]) and charge:
                # Credit never earns more than itself, or two lenders could serve each other rich.
                worth = (charge - drawn) * rate + drawn * min(rate, 1)
                earned[share["lender"], share["backend"]] += int(worth * _charge(share) // charge)
                spent[share["lender"], ""] += 0
    changes = [
        {
            "member": key[0],
            "backend": key[1],
            "earned": earned[key],
            "confirmed": 0,
            "spent": spent[key],
        }
        for key in sorted({*earned, *spent})
    ]
    upsert(connection, credits, changes, operator.add)


def _charge(counts: Json) -> int:
    return int(counts["prompt_tokens"] + counts["response_tokens"] - counts["waived_tokens"])


def confirm(connection: sa.Connection, backend: str) -> None:
    connection.execute(
        credits.update().where(_credit.backend == backend).values(confirmed=_credit.earned)
    )


def forfeit(connection: sa.Connection, backend: str) -> None:
    """Takes back what a GPU has earned since its last check."""
    lost = _credit.spent + _credit.earned - _credit.confirmed
    connection.execute(credits.update().where(_credit.backend == backend).values(spent=lost))
    confirm(connection, backend)
