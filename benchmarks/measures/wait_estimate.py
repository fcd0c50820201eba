"""How well the wait that we tell a queued client matches the wait that follows."""

import random
import statistics
import time

from benchmarks.harness.bench import Bench
from benchmarks.harness.client import Reply
from benchmarks.harness.errors import BenchmarkFailed
from benchmarks.harness.jobs import Api, Job
from benchmarks.harness.load import Crowd
from benchmarks.measures.findings import Finding
from benchmarks.measures.setup import start_ours

SLOTS, USERS = 8, 96
SETTLING_SECONDS = 20  # for the server to learn this load's throughput


async def estimate(bench: Bench, seconds: float) -> list[Finding]:
    """The median error of the estimated wait under steady load."""
    gateway, _ = await start_ours(bench, slots=SLOTS)
    lengths = random.Random(0)
    settled = time.monotonic() + SETTLING_SECONDS
    end = settled + 5 * seconds
    replies: list[Reply] = []

    async def user() -> None:
        while time.monotonic() < end:
            job = Job(Api.CHAT_STREAM, tokens=lengths.randint(20, 80), pace_ms=20)
            replies.append(await gateway.client.ask(job))

    async with Crowd() as crowd:
        crowd.add(user() for _ in range(USERS))
        await crowd.finish()
    waits = [
        (promised, reply.first_text_at - told_at)
        for reply in replies
        for told_at, promised in reply.promised_starts
        if settled <= told_at <= end and reply.first_text_at
    ]
    if not waits:
        raise BenchmarkFailed("No queued client was told its wait.")
    median = statistics.median
    return [
        Finding(f"Wait estimates checked ({USERS} users, {SLOTS} slots)", len(waits)),
        Finding("Real remaining wait, median", median(real for _, real in waits), "s"),
        Finding("Error of the estimate, median", median(abs(a - b) for a, b in waits), "s"),
        Finding("… relative", median(abs(told / real - 1) for told, real in waits) * 100, "%"),
        Finding("… signed; above 0 is too long", median(told - real for told, real in waits), "s"),
    ]
