"""What the pages read. No query here grows with the length of the request log."""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from ipaddress import IPv4Network, IPv6Network, ip_address
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa
from pydantic import BaseModel, ConfigDict, Field

from llm_server.config.schema import Settings
from llm_server.database import transcripts
from llm_server.database.blocks import network_of
from llm_server.database.keys import load_keys, seconds_of
from llm_server.database.members import NO_KEY, find_member
from llm_server.database.pieces import whole_texts
from llm_server.database.stories import Story
from llm_server.database.tables import hourly_load, hourly_requests, prompts
from llm_server.database.usage import HOUR, ids_of_member
from llm_server.errors import NotFound
from llm_server.generation import Json
from llm_server.text.searching import folded, terms_in

MAX_SEARCHED = 20_000
MAX_TIMED = 10_000
SEARCH_SECONDS = 1.0  # meanwhile this process's other queries wait

Outcome = Literal["served", "refused", "failed", "cancelled"]

_SIFTED = ("id", "timestamp", "ip", "token")
_STORY = ("outcome", "queue_time", "first_token_time", "gen_time", "timeline", "backend_url")
_LISTED = (
    *_SIFTED,
    *_STORY,
    "request_id",
    "api",
    "model",
    "status",
    "prompt_tokens",
    "response_tokens",
)
_LONGEST_REQUEST = timedelta(hours=12)
_REQUEST_ID_LENGTH = 28
_SIFTED_AT_ONCE = 2000
_TEXTS_AT_ONCE = 20
_PREVIEWED_END = 20_000  # characters
_PERCENTILES = (50, 90, 99)

_row = prompts.c
_NEWEST_FIRST = (_row.timestamp.desc(), _row.id.desc())

_Row = sa.Row[Any]
_Test = Callable[[_Row], bool]


class LogFilter(BaseModel):
    """`cursor` is the `next` of the page before. Times without a zone are UTC."""

    model_config = ConfigDict(extra="forbid")

    token: str | None = None
    member: str | None = None  # their id or their name
    ip: str | None = None  # an address, or a network with its /length
    model: str | None = None
    outcome: Outcome | None = None
    since: datetime | None = None
    until: datetime | None = None
    cursor: str | None = Field(None, pattern=r"^[0-9]{1,12}(\.[0-9]{1,20})?_[0-9]{1,18}$")
    limit: int = Field(50, ge=1, le=500)
    name: str | None = None  # of a key; if none has it, a part of their names
    id: str | None = None  # also as a reply has it, after `chatcmpl-` or the like
    words: str | None = Field(None, max_length=200)  # all of them, in the prompt or the reply
    backend: str | None = None  # the name of any that it was tried on
    slow: float | None = Field(None, ge=0)  # seconds until its first token, at least
    trouble: Literal["moved", "cut"] | None = None
    running_at: datetime | None = None  # A time with no seconds stands for its whole minute.

    @property
    def needs_timeline(self) -> bool:
        return bool(self.backend or self.slow is not None or self.trouble or self.running_at)


def request_id_in(text: str) -> str:
    """Takes an id as a reply has it: after a prefix, and for an output item before its number."""
    prefix, _, rest = text.strip().lower().replace("-", "_").rpartition("_")
    return rest[:_REQUEST_ID_LENGTH] if prefix in ("msg", "fc", "rs") else rest


def list_requests(connection: sa.Connection, wanted: LogFilter, settings: Settings) -> Json:
    """Returns a page of rows, newest first. It may be short and still have a `next`, since one
    call searches only so far for filters that have no index."""
    wanted, tests = _without_index(connection, wanted)
    if wanted.needs_timeline:
        wanted, test = _by_story(wanted, settings)
        tests.append(test)
    if tests or wanted.words:
        ids, cursor = _sift(connection, wanted, tests)
    else:
        rows, cursor = _by_index(connection, wanted)
        ids = [row.id for row in rows]
    stopped_at = float(cursor.partition("_")[0]) if cursor and len(ids) < wanted.limit else None
    return {
        "requests": _listed(connection, ids, settings),
        "next": cursor,
        "searched_back_to": stopped_at,
    }


def _without_index(connection: sa.Connection, wanted: LogFilter) -> tuple[LogFilter, list[_Test]]:
    tests: list[_Test] = []
    if wanted.name or wanted.member:
        member = wanted.member and find_member(connection, wanted.member).id
        key_ids = (
            set(ids_of_member(connection, member))
            if member
            else _keys_called(connection, wanted.name or "")
        )
        if len(key_ids) > 1 or wanted.token:
            tests.append(lambda row: row.token in key_ids)
        else:
            wanted = wanted.model_copy(update={"token": next(iter(key_ids), "")})
    if wanted.ip and "/" in wanted.ip:
        network = network_of(wanted.ip)
        is_within = cache(partial(_is_within, network))
        tests.append(lambda row: is_within(row.ip))
        wanted = wanted.model_copy(update={"ip": None})
    return wanted, tests


def _by_story(wanted: LogFilter, settings: Settings) -> tuple[LogFilter, _Test]:
    start = -math.inf
    if moment := wanted.running_at:
        start = seconds_of(moment)
        moment = datetime.fromtimestamp(min(max(start, 1e6), 1e10), UTC)
        end = moment + timedelta(seconds=0.001 if start % 60 else 60)
        ends = [end, *filter(None, [wanted.until])]
        period = {
            "since": wanted.since or moment - _LONGEST_REQUEST,
            "until": min(ends, key=seconds_of),
        }
        wanted = wanted.model_copy(update=period)

    def passes(row: _Row) -> bool:
        story = Story(row._asdict(), settings)
        return (
            story.ended_at >= start
            and story.silence >= (wanted.slow or 0)
            and (
                not wanted.backend or wanted.backend.casefold() in map(str.casefold, story.backends)
            )
            and (not wanted.trouble or wanted.trouble in story.troubles)
        )

    return wanted, passes


def _is_within(network: IPv4Network | IPv6Network, address: str) -> bool:
    try:
        return ip_address(address) in network
    except ValueError:  # it was erased, or came through a Unix socket
        return False


def _keys_called(connection: sa.Connection, name: str) -> set[str]:
    name, keys = folded(name), load_keys(connection).values()
    names = {key.id: (folded(key.name), folded(key.full_name)) for key in keys}
    whole = {key_id for key_id, stored in names.items() if name in stored}
    return whole or {key_id for key_id, (_, full) in names.items() if name in full}


def _by_index(connection: sa.Connection, wanted: LogFilter) -> tuple[Sequence[_Row], str | None]:
    conditions = _period(wanted)
    equal = wanted.model_dump(include={"token", "ip", "model", "outcome"}, exclude_none=True)
    if equal.get("token") == NO_KEY:
        conditions.append(_row.token.is_(None))
        del equal["token"]
    leader, horizon = next(iter(equal), None), None
    if wanted.id:
        conditions.append(_row.request_id == request_id_in(wanted.id))
        leader = None
    elif len(equal) > 1:
        # Follow the index of the rarest value, which reaches furthest back for the same work.
        reach = {by: _reach(connection, _row[by] == equal[by], *conditions) for by in equal}
        leader = min(reach, key=lambda by: reach[by] or 0)
        if horizon := reach[leader]:
            conditions.append(_row.timestamp >= horizon)
    for by, value in equal.items():
        # An expression has no index, which leaves the planner only the one that was chosen.
        conditions.append((_row[by] if by == leader else _row[by].concat("")) == value)
    names = _SIFTED + _STORY * wanted.needs_timeline
    query = sa.select(*(_row[name] for name in names)).where(*conditions)
    rows = connection.execute(query.order_by(*_NEWEST_FIRST).limit(wanted.limit + 1)).all()
    if len(rows) > wanted.limit:
        return rows[:-1], _cursor(rows[-2])
    return rows, f"{horizon!r}_0" if horizon else None


def _cursor(row: _Row) -> str:
    return f"{row.timestamp!r}_{row.id}"


def _sift(
    connection: sa.Connection, wanted: LogFilter, tests: list[_Test]
) -> tuple[list[int], str | None]:
    deadline, words = time.monotonic() + SEARCH_SECONDS, terms_in(wanted.words or "")
    found: list[int] = []
    for rows, cursor in _batches(connection, wanted, _TEXTS_AT_ONCE if words else _SIFTED_AT_ONCE):
        passed = [row for row in rows if all(test(row) for test in tests)]
        for row in _with_words(connection, passed, words) if passed and words else passed:
            found.append(row.id)
            if len(found) == wanted.limit:
                return found, _cursor(row)
        if time.monotonic() > deadline:
            return found, cursor
    return found, None


def _batches(
    connection: sa.Connection, wanted: LogFilter, size: int
) -> Iterator[tuple[Sequence[_Row], str | None]]:
    wanted = wanted.model_copy(update={"limit": _SIFTED_AT_ONCE})
    while True:
        rows, wanted.cursor = _by_index(connection, wanted)
        while len(rows) > size:
            yield rows[:size], _cursor(rows[size - 1])
            rows = rows[size:]
        yield rows, wanted.cursor
        if not wanted.cursor:
            return


def _with_words(
    connection: sa.Connection, rows: list[_Row], words: list[re.Pattern[str]]
) -> list[_Row]:
    """Searches in Python, since in SQL letter case and JSON's escapes would hide words."""
    query = sa.select(_row.id, _row.request_id, _row.api, _row.prompt, _row.response)
    found = connection.execute(query.where(_row.id.in_([row.id for row in rows]))).all()
    wholes, texts = whole_texts(connection, [row.request_id for row in found]), {}
    for row in found:
        prompt = wholes.get(row.request_id, {}).get("prompt", row.prompt)
        reply = [turn.text for turn in transcripts.reply_parts(row.response)]
        texts[row.id] = folded("\n".join([transcripts.readable(row.api, prompt), *reply]))
    return [row for row in rows if all(word.search(texts.get(row.id, "")) for word in words)]


def _listed(connection: sa.Connection, ids: list[int], settings: Settings) -> list[Json]:
    # MySQL gives nothing for a start that lies before the text's.
    is_long = sa.func.char_length(_row.prompt) > _PREVIEWED_END
    end = sa.case((is_long, sa.func.substr(_row.prompt, -_PREVIEWED_END)), else_=_row.prompt)
    query = sa.select(*(_row[name] for name in _LISTED), end.label("preview"))
    rows = connection.execute(query.where(_row.id.in_(ids)).order_by(*_NEWEST_FIRST)).mappings()
    listed = [_with_story(_plain(row), settings) for row in rows]
    for row in listed:
        row["preview"] = transcripts.preview(row["api"], row["preview"])
        del row["timeline"], row["backend_url"]
    return listed


def _with_story(row: Json, settings: Settings) -> Json:
    story = Story(row, settings)
    return row | {"timeline": story.steps, "backends": story.backends, "troubles": story.troubles}


def _period(wanted: LogFilter) -> list[sa.ColumnElement[bool]]:
    # One upper bound, because SQLite would seek to the first of two and walk to the other.
    ends = [(seconds_of(wanted.until), 0)] if wanted.until else []
    if wanted.cursor:
        moment, _, row_id = wanted.cursor.partition("_")
        ends.append((float(moment), int(row_id)))
    conditions = [_row.timestamp >= seconds_of(wanted.since)] if wanted.since else []
    if ends:
        end, end_id = min(ends)
        conditions += [_row.timestamp <= end, (_row.timestamp != end) | (_row.id < end_id)]
    return conditions


def _reach(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> float | None:
    """Returns the time of the last row that one call may search. None if there are fewer."""
    query = sa.select(_row.timestamp).where(*conditions).order_by(_row.timestamp.desc())
    last: float | None = connection.scalar(query.offset(MAX_SEARCHED - 1).limit(1))
    return last


def load_request(connection: sa.Connection, request_id: str, settings: Settings) -> Json:
    found = connection.execute(prompts.select().where(_row.request_id == request_id))
    if not (row := found.mappings().first()):
        raise NotFound("The log has no request with that id.")
    return _with_story(_plain(row), settings) | whole_texts(connection, [request_id]).get(
        request_id, {}
    )


def timings(connection: sa.Connection, since: float, until: float = 1e12) -> Json:
    """Covers every request that joined the queue, also if it never got a slot."""
    query = sa.select(_row.queue_time, _row.first_token_time)
    query = query.where(_row.queue_time.is_not(None), _row.timestamp.between(since, until))
    rows = connection.execute(query.order_by(_row.timestamp.desc()).limit(MAX_TIMED)).all()
    wait, first_token = (_percentiles([row[at] for row in rows]) for at in (0, 1))
    lost = sa.select(sa.func.sum(hourly_requests.c.timed_out))
    timed_out = connection.scalar(lost.where(hourly_requests.c.hour.between(since, until - 1)))
    return {
        "requests": len(rows),
        "timed_out": int(timed_out or 0),
        "wait": wait,
        "first_token": first_token,
    }


def _percentiles(measured: list[float | None]) -> dict[str, float | None]:
    values = sorted(value for value in measured if value is not None)
    return {
        f"p{rank}": values[math.ceil(len(values) * rank / 100) - 1] if values else None
        for rank in _PERCENTILES
    }


class RecentCaller(NamedTuple):
    key_id: str | None
    address: str
    origin: str | None  # the web page that it called from


def recent_callers(connection: sa.Connection) -> set[RecentCaller]:
    query = sa.select(_row.token, _row.ip, _row.headers).where(_row.outcome == "served")
    rows = connection.execute(query.order_by(_row.timestamp.desc()).limit(MAX_TIMED))
    origins = ((row, re.search(r'"origin":"([^"]+)"', row.headers or "")) for row in rows)
    return {RecentCaller(row.token, row.ip, found and found[1]) for row, found in origins}


def last_day(connection: sa.Connection) -> dict[int, int]:
    now = int(time.time() // HOUR * HOUR)
    hours = range(now - 23 * HOUR, now + 1, HOUR)
    rows = connection.execute(hourly_load.select().where(hourly_load.c.hour >= hours[0]))
    counts = {row.hour: row.requests for row in rows}
    return {hour: counts.get(hour, 0) for hour in hours}


def _plain(row: sa.RowMapping) -> Json:
    """SQLAlchemy's names are a subclass of str, which orjson refuses as a key."""
    return {f"{name}": value for name, value in row.items()}
