"""How long a freed slot stands empty."""

import itertools
import statistics

from benchmarks.harness.bench import Bench
from benchmarks.harness.engine import start_engine
from benchmarks.harness.errors import BenchmarkFailed
from benchmarks.harness.gateways import Gateway, backend, launch_ours
from benchmarks.harness.jobs import Job
from benchmarks.harness.load import Crowd, closed_loop
from benchmarks.harness.processes import free_port
from benchmarks.harness.redis_server import redis_url, start_redis
from benchmarks.measures.costs import added_latency_ms, warm_up
from benchmarks.measures.findings import Finding


async def handover(bench: Bench, seconds: float) -> list[Finding]:
    """The gap from a slot freeing to the next request reaching the engine, across processes."""
    engine, redis_port = await start_engine(bench), free_port()
    await start_redis(bench, redis_port, bench.gateway_core)
    # Two nodes, not two workers: only then is it known which process took a request.
    nodes = [
        launch_ours(bench, [backend(engine.url, slots=1)], redis_url=redis_url(redis_port))
        for _ in range(2)
    ]
    for node in nodes:
        await node.first_answer()
        await warm_up(node)
    latency = await added_latency_ms(nodes[0], engine, seconds / 2)
    port_of_job: dict[int, int] = {}

    async def keep_asking(node: Gateway) -> None:
        # Long enough that the other node's request is waiting by the time this one ends.
        replies = await closed_loop(node.client, Job(tokens=4, pace_ms=5), 1, seconds)
        port_of_job.update((reply.job.id, node.port) for reply in replies)

    async with Crowd() as crowd:
        crowd.add(map(keep_asking, nodes))
        await crowd.finish()
    records = [record for record in engine.records() if record.job in port_of_job]
    gaps = [
        (following.arrived - leaving.ended) * 1e3
        for leaving, following in itertools.pairwise(records)
        if port_of_job[leaving.job] != port_of_job[following.job]
    ]
    if len(gaps) < 2 or min(gaps) < 0:
        raise BenchmarkFailed("The two nodes did not take turns on their one slot.")
    return [
        Finding("Added median latency", latency, "ms"),
        Finding(
            "Slot handover across processes, median", statistics.median(gaps), "ms", 2 * latency
        ),
        Finding("… 95th percentile", statistics.quantiles(gaps, n=20)[-1], "ms"),
    ]
