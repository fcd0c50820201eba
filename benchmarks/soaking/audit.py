"""Do the replies, the rows and the slots add up?"""

import collections
import contextlib
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass

from redis.asyncio import Redis

from benchmarks.harness.client import Reply
from benchmarks.harness.processes import wait_until
from benchmarks.soaking.cluster import SLOTS, Cluster, database_of
from benchmarks.soaking.faults import FAULTS, Window
from benchmarks.soaking.traffic import PATIENCE_SECONDS, Traffic
from benchmarks.standin.records import Record
from benchmarks.standin.script import TOKEN_CHARS, WORDS

LEFTOVER_KEYS = (
    "llm:tickets",
    "llm:slots:*",
    "llm:line:*",
    "llm:held:*",
    "llm:owned:*",
    "llm:lanes",
    "llm:turn*",
)
SETTLING_SECONDS = 30
AFTERMATH_SECONDS = 5  # of a fault: the pause in which processes restore their tickets
LEASE_SECONDS = 12  # by when a dead process's requests have stopped counting
CLOSE_NOTICE_SECONDS = 0.1  # an engine learns of a cancel a moment after the slot was given on

Rows = dict[str, list[bool]]  # for each request id, `is_error` of each of its rows


@dataclass(frozen=True)
class Check:
    claim: str
    observed: str
    violations: Sequence[str]


async def audit(cluster: Cluster, traffic: Traffic, windows: Sequence[Window]) -> list[Check]:
    nothing_left = await _nothing_left(cluster)
    probes = await traffic.probe()
    answered = [reply for reply in traffic.replies if reply.answered]

    async def rows_arrived() -> bool:
        return {reply.request_id for reply in answered} - {None} <= set(_read_rows(cluster))

    await wait_until(rows_arrived, SETTLING_SECONDS, every=1)
    rows = _read_rows(cluster)
    return [
        _texts(answered, rows),
        _rows(answered, rows),
        _prompts(cluster),
        _capacity(cluster, windows),
        _unharmed(traffic.replies, windows),
        nothing_left,
        Check(
            f"No request hung for {PATIENCE_SECONDS} s or got a 500",
            f"{len(traffic.replies):,} sent, {traffic.hang_ups:,} hung up on purpose",
            [r.describe() for r in (*traffic.hung, *(r for r in answered if r.status == 500))],
        ),
        Check(
            "Afterwards every API works on every node",
            f"{len(probes)} requests",
            [reply.describe() for reply in probes if not reply.is_right],
        ),
    ]


def _read_rows(cluster: Cluster) -> Rows:
    rows = collections.defaultdict(list)
    for node in cluster.nodes:
        with contextlib.closing(sqlite3.connect(database_of(node), timeout=30)) as database:
            for request_id, is_error in database.execute(
                "SELECT request_id, is_error FROM prompts"
            ):
                rows[request_id].append(bool(is_error))
    return dict(rows)


def _prompts(cluster: Cluster) -> Check:
    listed = "manifests, json_each(pieces, '$.prompt') AS piece"
    lacking = "(scope, piece.value) NOT IN (SELECT scope, id FROM pieces)"
    count, broken = 0, []
    for node in cluster.nodes:
        with contextlib.closing(sqlite3.connect(database_of(node), timeout=30)) as database:
            count += database.execute("SELECT COUNT(*) FROM manifests").fetchone()[0]
            broken += database.execute(f"SELECT DISTINCT request_id FROM {listed} WHERE {lacking}")
    return Check(
        "Every long prompt has all its pieces", f"{count:,} prompts", [row[0] for row in broken]
    )


def _texts(answered: Sequence[Reply], rows: Rows) -> Check:
    complete = [reply for reply in answered if reply.looks_complete]
    different = [reply for reply in complete if not reply.is_right]
    wrong = [reply for reply in different if not _is_error_told_as_text(reply, rows)]
    return Check(
        "Every reply that looked complete has exactly the right text",
        f"{len(complete) - len(different):,} right, "
        f"{len(different) - len(wrong):,} errors told as text",
        [reply.describe() for reply in wrong],
    )


def _is_error_told_as_text(reply: Reply, rows: Rows) -> bool:
    """Kobold's and ooba's clients can be shown an error only as more text.

    So accept a right beginning followed by a message, if the row agrees that it failed.
    """
    if reply.job.api.openai or rows.get(reply.request_id or "") != [True]:
        return False
    text, expected = reply.text, reply.job.expected_text
    for start in range(0, len(text), TOKEN_CHARS):
        token = text[start : start + TOKEN_CHARS]
        if not expected.startswith(token, start):
            return token not in WORDS  # the engine's own word out of place is a gap or a repeat
    return False


def _rows(answered: Sequence[Reply], rows: Rows) -> Check:
    missing = [reply for reply in answered if reply.request_id not in rows]
    ids = collections.Counter(reply.request_id for reply in answered if reply.request_id)
    return Check(
        "Every answered request has exactly one row",
        f"{len(answered):,} answered, {sum(map(len, rows.values())):,} rows",
        [
            *(f"no row for {reply.describe()}" for reply in missing),
            *(f"{len(found)} rows for {key}" for key, found in rows.items() if len(found) > 1),
            *(f"{count} replies share the id {key}" for key, count in ids.items() if count > 1),
        ],
    )


def _unharmed(replies: Sequence[Reply], windows: Sequence[Window]) -> Check:
    """Leaves out those who hung up, and what an earlier fault may still have caused."""
    harmless = [it for it in windows if FAULTS[it.fault].is_harmless]
    harmful = [it for it in windows if it not in harmless]

    def met(reply: Reply, among: Sequence[Window], after: float) -> bool:
        return any(it.start <= reply.ended_at and reply.sent_at <= it.end + after for it in among)

    judged = [
        reply
        for reply in replies
        if (reply.answered or reply.error)
        and met(reply, harmless, AFTERMATH_SECONDS)
        and not met(reply, harmful, LEASE_SECONDS)
    ]
    return Check(
        "No reload, flood or large body cost another user a reply",
        f"{len(judged):,} meanwhile",
        [reply.describe() for reply in judged if not reply.is_right],
    )


def _capacity(cluster: Cluster, windows: Sequence[Window]) -> Check:
    excused = [window for window in windows if FAULTS[window.fault].may_overfill]
    peak_inside = peak_outside = 0
    violations = []
    for engine in cluster.every_engine_started:
        for record, running in _running_at_each_arrival(engine.records()):
            if any(w.start <= record.arrived <= w.end + AFTERMATH_SECONDS for w in excused):
                peak_inside = max(peak_inside, running)
                continue
            peak_outside = max(peak_outside, running)
            if running > SLOTS:
                earlier = [window.fault for window in windows if window.start <= record.arrived]
                violations.append(
                    f"job {record.job} made {running} on {engine.url}; last fault: {earlier[-1:]}"
                )
    return Check(
        f"No engine ran more than its {SLOTS} slots, outside a stall or a Redis restart",
        f"peak {peak_outside} outside, {peak_inside} inside",
        violations,
    )


def _running_at_each_arrival(records: Sequence[Record]) -> list[tuple[Record, int]]:
    ends: list[float] = []
    counts = []
    for record in records:
        ends = [end for end in ends if end > record.arrived]
        counts.append((record, len(ends) + 1))
        ends.append(record.ended - (CLOSE_NOTICE_SECONDS if record.cancelled else 0))
    return counts


async def _nothing_left(cluster: Cluster) -> Check:
    leftovers: list[str] = []

    async def clean() -> bool:
        leftovers.clear()
        for node in cluster.nodes:
            stats = await node.queue_stats()
            if stats["queued"] or stats["processing"]:
                leftovers.append(f"{node.client.url}/api/stats shows {stats}")
        async with Redis.from_url(cluster.redis_url, decode_responses=True) as redis:
            for pattern in LEFTOVER_KEYS:
                leftovers.extend(f"Redis still has {key!r}" for key in await redis.keys(pattern))
        return not leftovers

    await wait_until(clean, SETTLING_SECONDS, every=0.5)
    return Check("No slot, ticket or per-client count is left", f"{len(leftovers)} left", leftovers)
