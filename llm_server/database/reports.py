"""Usage as an admin asks for it, on the command line, the admin API and the pages."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, date, datetime
from typing import Annotated

import sqlalchemy as sa
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

from llm_server.config.backend_names import LENT_MARK, backend_name
from llm_server.config.schema import Settings
from llm_server.database.credits import Credit, credits_of
from llm_server.database.keys import Key, find_key, load_keys
from llm_server.database.members import NO_KEY, NO_KEY_NAME, find_member
from llm_server.database.usage import (
    COUNTS,
    GROUPS,
    Totals,
    key_totals,
    last_days,
    usage_report,
)
from llm_server.errors import NotFound
from llm_server.generation import Json

_NAME_COLUMNS = {"member": ("member_name",), "key": ("name",), "lender": ("lender_name",)}


def _date(text: object) -> object:
    """The year must come first, since 01/02 means two things."""
    if found := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", str(text).strip()):
        return date(*map(int, found.groups()))
    if isinstance(text, str):
        raise ValueError("should be a date such as 2030-01-31")
    return text


def _known_groups(names: tuple[str, ...]) -> tuple[str, ...]:
    if not set(names) <= GROUPS.keys():
        raise ValueError(f"should be among {', '.join(GROUPS)}")
    return tuple(dict.fromkeys(names))


def _split(names: object) -> object:
    return names.lower().replace(",", " ").split() if isinstance(names, str) else names


Day = Annotated[date, BeforeValidator(_date)]


class UsageFilter(BaseModel):
    """Days are UTC, and both ends count. `days` are those up to `until`, or else up to today."""

    model_config = ConfigDict(extra="forbid")

    days: int | None = Field(None, ge=1, le=20000)
    since: Day | None = None
    until: Day | None = None
    by: Annotated[tuple[str, ...], BeforeValidator(_split), AfterValidator(_known_groups)] = ()
    key: str | None = None  # its id or its name, or NO_KEY
    member: str | None = None  # their id or their name

    @field_validator("since", "until")
    @classmethod
    def _agrees(cls, day: date | None, info: ValidationInfo) -> date | None:
        if day and info.field_name == "since" and info.data.get("days"):
            raise ValueError("cannot stand beside days")
        if day and (since := info.data.get("since")) and day < since:
            raise ValueError("is before the first day")
        return day

    @property
    def last_day(self) -> date:
        return self.until or datetime.now(UTC).date()

    @property
    def first_day(self) -> date | None:
        if not self.days:
            return self.since
        return date.fromordinal(max(self.last_day.toordinal() - self.days + 1, 1))

    @property
    def columns(self) -> list[str]:
        groups = (name for group in self.by for name in (group, *_NAME_COLUMNS.get(group, ())))
        return [*groups, *COUNTS]


def _id_of(connection: sa.Connection, reference: str) -> str:
    if reference == NO_KEY:
        return ""
    try:
        return find_key(connection, reference).id
    except NotFound:
        if reference in key_totals(connection):  # which outlive a key whose row is deleted
            return reference
        raise


def report(connection: sa.Connection, wanted: UsageFilter, settings: Settings) -> list[Json]:
    """Returns the heaviest first, unless the report is by day."""
    key_id = wanted.key and _id_of(connection, wanted.key)
    since, until = str(wanted.first_day or ""), str(wanted.until or date.max)
    member = wanted.member and find_member(connection, wanted.member).id
    rows = usage_report(connection, wanted.by, since, key_id, until, member)
    if not {"member", "key", "lender", "backend"}.isdisjoint(wanted.by):
        names = {"": NO_KEY_NAME} | {
            key.id: key.full_name for key in load_keys(connection).values()
        }
        rows = [_with_names(row, names, settings) for row in rows]
    if "day" not in wanted.by:
        rows.sort(key=lambda row: -row["prompt_tokens"] - row["response_tokens"])
    return rows


def _with_names(row: Json, names: Mapping[str, str], settings: Settings) -> Json:
    if "key" in row:
        row["name"] = names.get(row["key"], "")
    if "member" in row:
        row["member_name"] = names.get(row["member"], "")
    if "lender" in row:
        row["lender_name"] = names.get(row["lender"], "")
    if backend := row.get("backend", ""):
        row["backend"] = backend_name(backend, settings)
    if backend.startswith(LENT_MARK) and (name := names.get(backend.split(":")[1])):
        row["backend"] += f" ({name})"
    return row


def member_report(connection: sa.Connection, only: str | None = None) -> list[tuple[Key, Json]]:
    """Returns each member, with their state, their use and what their keys have."""
    by_member: dict[str, list[Key]] = defaultdict(list)
    for key in load_keys(connection).values():
        if only in (None, key.member):
            by_member[key.member].append(key)
    totals, used_on = key_totals(connection, only and [only]), last_days(connection)
    credits, report = credits_of(connection), []
    for member_id, its in by_member.items():
        if member := next((key for key in its if key.is_first), None):
            in_use = [key for key in its if key.is_issued and not key.revoked]
            has_lost_all = not in_use and any(key.revoked for key in its)
            state = replace(member, revoked=has_lost_all and not member.is_suspended).state
            facts = {
                "state": state,
                "keys": len(in_use),
                "credit": credits.get(member_id, Credit()).describe(),
                "key_ids": [key.id for key in its],
                "rights": sorted({right for key in in_use for right in key.rights}),
                "last_used": max(used_on.get(key.id, "") for key in its) or None,
            }
            report.append((member, facts | totals.get(member_id, Totals())._asdict()))
    return report
