"""One node with 10,000 clients waiting for its one slot."""

import asyncio
import contextlib
import statistics
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from benchmarks.harness.bench import Bench
from benchmarks.harness.client import Reply
from benchmarks.harness.errors import BenchmarkFailed
from benchmarks.harness.gateways import Gateway
from benchmarks.harness.jobs import Api, Job
from benchmarks.harness.load import Crowd, open_streams
from benchmarks.harness.processes import wait_until
from benchmarks.harness.redis_server import RedisWork
from benchmarks.measures.findings import Finding, ratio
from benchmarks.measures.setup import private_redis_url, start_ours
from benchmarks.measures.sizes import FLAT

WAITING = 10_000
WAVE = 500
WORKERS = 2
PROMPT_MS = 250  # the slowest answer from a status route that still counts as prompt


async def waiting(bench: Bench, seconds: float) -> list[Finding]:
    """10,000 streams waiting: their order, Redis's calls, and how prompt status routes stay."""
    gateway, engine = await start_ours(bench, slots=1, workers=WORKERS)
    wave_of_job: dict[int, int] = {}

    def join(place: int) -> Coroutine[Any, Any, Reply]:
        job = Job(Api.CHAT_STREAM, tokens=4)
        wave_of_job[job.id] = place // WAVE
        return gateway.client.ask(job)

    async with Crowd() as crowd:
        async with _slot_taken(gateway):
            await _line_up(gateway, crowd, WAITING, join)
            findings = await _watch_standing_queue(bench, gateway, seconds)
        started = time.monotonic()
        await crowd.finish()
        draining = time.monotonic() - started
    # Within a wave the order of arrival is unknown; between waves it is certain.
    waves = [wave_of_job[record.job] for record in engine.records() if record.job in wave_of_job]
    misplaced = sum(wave != due for wave, due in zip(waves, sorted(waves), strict=True))
    return [
        *findings,
        Finding(f"Time to serve all {WAITING:,} through one slot", draining, "s"),
        Finding(f"Served outside their wave of {WAVE} arrivals", misplaced, at_most=0),
    ]


async def queue_cost(bench: Bench, seconds: float) -> list[Finding]:
    """CPU and Redis script time per request with 100 and with 10,000 waiting."""
    cpu, scripts = [], []
    for length in (100, WAITING):
        async with bench.scope():
            cpu_ms, script_us = await _cost_at_length(bench, length, seconds)
        cpu.append(Finding(f"CPU per request, {length:,} waiting", cpu_ms, "ms"))
        scripts.append(Finding(f"Script time per request, {length:,} waiting", script_us, "µs"))
    return [
        *cpu,
        ratio("… against 100 waiting", cpu[1].value, cpu[0].value, FLAT),
        *scripts,
        ratio("… against 100 waiting", scripts[1].value, scripts[0].value),
    ]


async def _cost_at_length(bench: Bench, length: int, seconds: float) -> tuple[float, float]:
    gateway, _ = await start_ours(bench, slots=1, workers=WORKERS)
    url, served = private_redis_url(gateway), 0

    async def keep_rejoining(_: int) -> None:
        nonlocal served
        while True:
            await gateway.client.ask(Job())
            served += 1

    async with Crowd() as crowd:
        async with _slot_taken(gateway):
            await _line_up(gateway, crowd, length, keep_rejoining)
        await crowd.until(lambda: served > 100, "the queue to move")
        work_before = await RedisWork.so_far(url)
        cpu_before, served_before = gateway.tree.cpu_seconds(), served
        await asyncio.sleep(2 * seconds)  # several heartbeats, whose work grows with the queue
        cpu, count = gateway.tree.cpu_seconds() - cpu_before, served - served_before
        work = await RedisWork.so_far(url) - work_before
        crowd.raise_any_failure()
    if not count:
        raise BenchmarkFailed(f"The queue stopped moving with {length:,} waiting.")
    return cpu / count * 1e3, work.script_microseconds / count


@contextlib.asynccontextmanager
async def _slot_taken(gateway: Gateway) -> AsyncIterator[None]:
    slow = Reply(Job(Api.CHAT_STREAM, tokens=2000, pace_ms=250))
    async with Crowd() as crowd:
        await open_streams(crowd, gateway.client, [slow])
        yield
        crowd.raise_any_failure()


async def _line_up(
    gateway: Gateway, crowd: Crowd, length: int, join: Callable[[int], Coroutine[Any, Any, object]]
) -> None:
    joined = 0

    async def all_queued() -> bool:
        crowd.raise_any_failure()
        return bool((await gateway.queue_stats())["queued"] == joined)

    while joined < length:
        wave = range(joined, min(joined + WAVE, length))
        crowd.add(map(join, wave))
        joined = wave.stop
        if not await wait_until(all_queued, 60, every=0.2):
            raise BenchmarkFailed(f"{joined:,} asked, but stats show {await gateway.queue_stats()}")


async def _watch_standing_queue(bench: Bench, gateway: Gateway, seconds: float) -> list[Finding]:
    url = private_redis_url(gateway)
    times: dict[str, list[float]] = {"/health": [], "/api/stats": []}
    work_before, cpu_before = await RedisWork.so_far(url), gateway.tree.cpu_seconds()
    started = time.monotonic()
    while time.monotonic() < started + 2 * seconds:
        for path, taken in times.items():
            asked = time.monotonic()
            if not await bench.is_ok(gateway.client.url + path):
                raise BenchmarkFailed(f"{path} failed with {WAITING:,} waiting.")
            taken.append((time.monotonic() - asked) * 1e3)
        await asyncio.sleep(0.1)
    work, elapsed = await RedisWork.so_far(url) - work_before, time.monotonic() - started
    busy = (gateway.tree.cpu_seconds() - cpu_before) / elapsed
    during = f"{WAITING:,} waiting"
    findings = [
        Finding(f"Memory, {during}", gateway.tree.memory_mib(), "MiB"),
        Finding(f"Share of a core, {during}", busy * 100, "%"),
        Finding(f"Redis round trips per second, {during}", work.socket_reads / elapsed),
        Finding("… commands per second, those in scripts too", work.commands / elapsed),
    ]
    for path, taken in times.items():
        findings += [
            Finding(f"`{path}`, {during}, median", statistics.median(taken), "ms"),
            Finding("… slowest", max(taken), "ms", PROMPT_MS),
        ]
    return findings
