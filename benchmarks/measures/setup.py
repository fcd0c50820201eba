"""Our server before a stand-in engine, ready to be measured."""

from benchmarks.harness.bench import Bench
from benchmarks.harness.engine import Engine, start_engine
from benchmarks.harness.gateways import AMPLE_SLOTS, Gateway, backend, launch_ours
from benchmarks.measures.costs import warm_up


async def start_ours(
    bench: Bench,
    slots: int = AMPLE_SLOTS,
    workers: int = 1,
    cores: set[int] | None = None,
) -> tuple[Gateway, Engine]:
    engine = await start_engine(bench)
    gateway = launch_ours(
        bench,
        [backend(engine.url, slots)],
        cores=cores,
        workers=workers,
        max_queue_length=20_000,
        queue_timeout=600,
        preempt_after=600,  # or the reply that keeps a long queue standing would be paused
    )
    await gateway.first_answer()
    await warm_up(gateway)
    return gateway, engine


def private_redis_url(gateway: Gateway) -> str:
    return f"unix://{gateway.folder / 'redis.sock'}"
