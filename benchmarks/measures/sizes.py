"""How cost grows with the size of a request."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from benchmarks.harness.bench import Bench
from benchmarks.harness.client import Reply
from benchmarks.harness.engine import start_engine
from benchmarks.harness.gateways import backend, launch_ours
from benchmarks.harness.jobs import Api, Job
from benchmarks.harness.load import Crowd, open_streams
from benchmarks.measures.costs import cpu_ms_per_request, cpu_ms_per_turn, cpu_us_per_token
from benchmarks.measures.findings import Finding, ratio
from benchmarks.measures.setup import start_ours

FLAT = 1.2  # what two runs of the same measure can differ by
LONG_PROMPT_CHARS = 32_000


async def prompt(bench: Bench, seconds: float) -> list[Finding]:
    """A 32 KB prompt beside a short one."""
    gateway, engine = await start_ours(bench)
    findings, per_token = [], []
    for label, job in (("short", Job()), ("32 KB", Job(prompt_chars=LONG_PROMPT_CHARS))):
        per_request = await cpu_ms_per_request(gateway, job, seconds)
        stream = replace(job, api=Api.CHAT_STREAM)
        per_token.append(await cpu_us_per_token(gateway, engine, stream, seconds))
        findings += [
            Finding(f"CPU per request, {label} prompt", per_request, "ms"),
            Finding(f"CPU per token, {label} prompt", per_token[-1], "µs"),
        ]
    return [*findings, ratio("… against the short prompt", per_token[1], per_token[0], FLAT)]


async def reply(bench: Bench, seconds: float) -> list[Finding]:
    """CPU per token of a 4,000-token reply beside a 400-token one."""
    gateway, _ = await start_ours(bench)
    findings = []
    for tokens in (400, 4000):
        job = Job(Api.CHAT_STREAM, tokens, pace_ms=2)
        per_request = await cpu_ms_per_request(gateway, job, seconds, at_once=10)
        what = f"CPU per token, {tokens:,}-token reply (10 streams, a token every 2 ms)"
        findings.append(Finding(what, per_request * 1000 / tokens, "µs"))
    short, long = findings
    return [short, long, ratio("… against 400 tokens", long.value, short.value, FLAT)]


async def turn(bench: Bench, seconds: float) -> list[Finding]:
    """An agent's turn, one of ten times the size, and how long that holds up another stream."""
    engine = await start_engine(bench)
    gateway = launch_ours(bench, [backend(engine.url) | {"context_size": 2_000_000}])
    await gateway.first_answer()
    usual = await cpu_ms_per_turn(gateway, Api.CHAT_STREAM)
    large = await cpu_ms_per_turn(gateway, Api.CHAT_STREAM, rounds=1700)
    neighbour = Reply(Job(Api.CHAT_STREAM, 100_000, pace_ms=20))
    async with Crowd() as crowd:
        await open_streams(crowd, gateway.client, [neighbour])
        for more in range(10):  # The first of these is all new.
            await gateway.client.ask(Job(Api.CHAT_STREAM, rounds=range(1700 + more), user=999))
    gap = max(later - earlier for earlier, later in pairwise(neighbour.times))
    return [
        Finding("CPU per turn of 400 KB", usual, "ms"),
        Finding("CPU per turn of 4 MB", large, "ms"),
        ratio("… against the usual", large, usual, at_most=10),
        Finding("The longest gap in a stream beside those, a token every 20 ms", gap * 1000, "ms"),
    ]


async def linear(bench: Bench, seconds: float) -> list[Finding]:
    """The usual against ten times the usual prompt, reply, message count and stop strings."""
    gateway, _ = await start_ours(bench)
    cases: tuple[tuple[str, int, Callable[[int], Job]], ...] = (
        ("prompt characters", LONG_PROMPT_CHARS, lambda size: Job(prompt_chars=size)),
        ("reply tokens", 400, lambda size: Job(Api.CHAT_STREAM, size, stop_strings=20)),
        ("messages", 50, lambda size: Job(messages=size, prompt_chars=200 * size)),
        ("stop strings", 20, lambda size: Job(Api.CHAT_STREAM, 400, stop_strings=size)),
    )
    findings = []
    for what, usual, job_of in cases:
        costs = []
        for size in (usual, 10 * usual):
            costs.append(await cpu_ms_per_request(gateway, job_of(size), seconds / 2, at_once=8))
            findings.append(Finding(f"CPU per request, {size:,} {what}", costs[-1], "ms"))
        findings.append(ratio("… against the usual", costs[1], costs[0], at_most=10 * FLAT))
    return findings
