"""The figures that size a deployment: what a second worker adds, and what Redis spends."""

import time

from benchmarks.harness.bench import Bench
from benchmarks.harness.jobs import Job
from benchmarks.harness.load import closed_loop
from benchmarks.harness.redis_server import RedisWork
from benchmarks.measures.costs import settled_cpu_seconds
from benchmarks.measures.findings import Finding, ratio
from benchmarks.measures.setup import private_redis_url, start_ours


async def workers(bench: Bench, seconds: float) -> list[Finding]:
    """Two workers against one."""
    spare = bench.all_cores - bench.load_core
    cores = spare if len(spare) >= 2 else bench.all_cores
    note = ", sharing cores with the load" if cores & bench.load_core else ""
    findings, rates = [], []
    for count, label in ((1, "one worker"), (2, "two workers")):
        async with bench.scope():
            gateway, _ = await start_ours(bench, workers=count, cores=cores)
            before, started = await settled_cpu_seconds(gateway), time.monotonic()
            served = len(await closed_loop(gateway.client, Job(), 64, seconds))
            rates.append(served / (time.monotonic() - started))
            cpu = await settled_cpu_seconds(gateway) - before
        findings += [
            Finding(f"CPU per request, {label}", cpu / served * 1e3, "ms"),
            Finding(f"Requests per second, {label}{note}", rates[-1]),
        ]
    return [*findings, ratio("… against one worker", rates[1], rates[0])]


async def redis(bench: Bench, seconds: float) -> list[Finding]:
    """Redis's script time per request."""
    gateway, _ = await start_ours(bench)
    url = private_redis_url(gateway)
    before = await RedisWork.so_far(url)
    served = len(await closed_loop(gateway.client, Job(), 32, seconds))
    work = await RedisWork.so_far(url) - before
    script_time = work.script_microseconds / served
    return [
        Finding("Redis scripts per request", work.script_calls / served),
        Finding("Redis script time per request", script_time, "µs"),
        Finding("Requests per second at which scripts alone fill one Redis", 1e6 / script_time),
    ]
