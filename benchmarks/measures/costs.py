"""What any gateway costs. CPU and memory are those of its whole process tree."""

import asyncio
import dataclasses
import itertools
import statistics
import time

from benchmarks.harness.client import Reply
from benchmarks.harness.engine import Engine
from benchmarks.harness.gateways import Gateway
from benchmarks.harness.jobs import Api, Job
from benchmarks.harness.load import another, closed_loop, held_streams
from benchmarks.standin.script import TOKEN_CHARS, TOKENS_BEFORE_HOLD

TOKEN_PACE_MS = 20

_TURNS = 100
_session_starts = itertools.count()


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


async def cpu_ms_per_turn(gateway: Gateway, api: Api, rounds: int = 150) -> float:
    """Of one agent's turns with about `rounds` tool calls, without the first, which is all new."""
    start = next(_session_starts)

    async def turn(more: int) -> None:
        await gateway.client.ask(Job(api, rounds=range(start, start + rounds + more), user=start))

    await turn(-_TURNS // 2)
    before = await settled_cpu_seconds(gateway)
    for number in range(1, _TURNS + 1):
        await turn(number - _TURNS // 2)
    return (await settled_cpu_seconds(gateway) - before) / _TURNS * 1e3


async def cpu_us_per_token(gateway: Gateway, engine: Engine, like: Job, seconds: float) -> float:
    """Over 100 streams, from the moment all are open: opening one is a cost per request."""
    streams, tokens = 100, max(1, round(seconds * 1000 / TOKEN_PACE_MS))
    job = dataclasses.replace(like, tokens=tokens + TOKENS_BEFORE_HOLD, pace_ms=TOKEN_PACE_MS)
    async with held_streams(gateway.client, engine, job, streams):
        before = gateway.tree.cpu_seconds()
    return (await settled_cpu_seconds(gateway) - before) / (streams * tokens) * 1e6


async def token_delays_ms(gateway: Gateway, engine: Engine, seconds: float) -> list[float]:
    """From when each token of 100 streams was due at the engine until the client had it."""
    like = Job(Api.CHAT_STREAM, tokens=round(2000 * seconds / TOKEN_PACE_MS), pace_ms=TOKEN_PACE_MS)

    async def ask(place: int) -> Reply:
        await asyncio.sleep(place * 0.0031)  # out of step with each other
        return await gateway.client.ask(another(like))

    replies = await asyncio.gather(*map(ask, range(100)))
    began = {record.job: record.arrived for record in engine.records()}
    delays = []
    for reply in replies:
        pieces = zip(reply.times, reply.pieces, strict=True)
        each_character = [at for at, piece in pieces for _ in piece]
        for number, at in enumerate(each_character[TOKEN_CHARS - 1 :: TOKEN_CHARS], 1):
            delays.append((at - began[reply.job.id]) * 1e3 - number * TOKEN_PACE_MS)
    return delays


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
