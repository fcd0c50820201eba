"""What any gateway costs. CPU and memory are those of its whole process tree."""

import asyncio
import dataclasses
import statistics
import time

from benchmarks.harness.engine import Engine
from benchmarks.harness.gateways import Gateway
from benchmarks.harness.jobs import Api, Job
from benchmarks.harness.load import closed_loop, held_streams
from benchmarks.standin.script import TOKENS_BEFORE_HOLD

TOKEN_PACE_MS = 20


async def warm_up(gateway: Gateway) -> None:
    """Lazy imports and empty connection pools belong to the launch, not to a request."""
    await closed_loop(gateway.client, Job(Api.CHAT_STREAM), at_once=4, seconds=0.2)
    await closed_loop(gateway.client, Job(), at_once=32, seconds=0.5)


async def settled_cpu_seconds(gateway: Gateway) -> float:
    """Waits first, so that work put off until after a reply, such as its SQL row, is counted."""
    await asyncio.sleep(1)
    return gateway.tree.cpu_seconds()


async def cpu_ms_per_request(
    gateway: Gateway, like: Job, seconds: float, at_once: int = 32
) -> float:
    before = await settled_cpu_seconds(gateway)
    replies = await closed_loop(gateway.client, like, at_once, seconds)
    return (await settled_cpu_seconds(gateway) - before) / len(replies) * 1e3


async def cpu_us_per_token(gateway: Gateway, engine: Engine, like: Job, seconds: float) -> float:
    """Over 100 streams, from the moment all are open: opening one is a cost per request."""
    streams, tokens = 100, max(1, round(seconds * 1000 / TOKEN_PACE_MS))
    job = dataclasses.replace(like, tokens=tokens + TOKENS_BEFORE_HOLD, pace_ms=TOKEN_PACE_MS)
    async with held_streams(gateway.client, engine, job, streams):
        before = gateway.tree.cpu_seconds()
    return (await settled_cpu_seconds(gateway) - before) / (streams * tokens) * 1e6


async def added_latency_ms(gateway: Gateway, engine: Engine, seconds: float) -> float:
    """Takes turns with direct requests, so that drift in the machine cancels out."""
    through: list[float] = []
    direct: list[float] = []
    deadline = time.monotonic() + seconds
    while not through or time.monotonic() < deadline:
        for client, times in ((gateway.client, through), (engine.direct, direct)):
            for _ in range(10):
                reply = await client.ask(Job())
                times.append(reply.ended_at - reply.sent_at)
    return (statistics.median(through) - statistics.median(direct)) * 1e3


async def memory_mib_with_open_streams(gateway: Gateway, engine: Engine, streams: int) -> float:
    job = Job(Api.CHAT_STREAM, tokens=TOKENS_BEFORE_HOLD + 1)
    async with held_streams(gateway.client, engine, job, streams):
        return gateway.tree.memory_mib()
