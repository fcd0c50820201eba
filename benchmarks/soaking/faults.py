"""Each fault breaks, replaces or strains one real process, and returns once that is over."""

import asyncio
import contextlib
import random
import signal
import sqlite3
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from benchmarks.harness.errors import BenchmarkFailed
from benchmarks.harness.processes import REPOSITORY, ProcessTree, wait_until
from benchmarks.soaking import strain
from benchmarks.soaking.cluster import WORKERS, Cluster, database_of

STALL_SECONDS = 12  # longer than a lease
DOWN_SECONDS = 3


@dataclass(frozen=True)
class Fault:
    inflict: Callable[[Cluster, random.Random], Awaitable[None]]
    may_overfill: bool = False  # whether an engine may see more than its slots meanwhile
    is_harmless: bool = False  # whether every user must still get the right reply


@dataclass(frozen=True)
class Window:
    fault: str
    start: float
    end: float


async def _kill_engine(cluster: Cluster, dice: random.Random) -> None:
    engine = dice.choice(cluster.engines)
    await engine.tree.kill()
    await asyncio.sleep(DOWN_SECONDS)
    await cluster.restart_engine(engine)


async def _stall_engine(cluster: Cluster, dice: random.Random) -> None:
    await _stall(dice.choice(cluster.engines).tree)


async def _kill_worker(cluster: Cluster, dice: random.Random) -> None:
    node = dice.choice(cluster.nodes)
    victim = dice.choice(node.tree.workers(node.port))
    victim.kill()

    async def replaced() -> bool:
        workers = node.tree.workers(node.port)
        return victim not in workers and len(workers) == WORKERS

    if not await wait_until(replaced, 30, every=0.5):
        raise BenchmarkFailed("A killed worker was not replaced.")


async def _kill_node(cluster: Cluster, dice: random.Random) -> None:
    node = dice.choice(cluster.nodes)
    await node.tree.kill()
    await asyncio.sleep(DOWN_SECONDS)
    await cluster.restart_node(node)


async def _terminate_node(cluster: Cluster, dice: random.Random) -> None:
    node = dice.choice(cluster.nodes)
    if not await node.tree.stop(grace=60):
        raise BenchmarkFailed("A node still had processes 60 s after SIGTERM.")
    await cluster.restart_node(node)


async def _restart_redis(cluster: Cluster, dice: random.Random) -> None:
    await cluster.redis.kill()
    await asyncio.sleep(dice.uniform(0, DOWN_SECONDS))
    await cluster.start_redis()


async def _stall_redis(cluster: Cluster, dice: random.Random) -> None:
    await _stall(cluster.redis)


async def _lock_database(cluster: Cluster, dice: random.Random) -> None:
    path = database_of(dice.choice(cluster.nodes))
    with contextlib.closing(sqlite3.connect(path, timeout=30, check_same_thread=False)) as database:
        await asyncio.to_thread(database.execute, "BEGIN EXCLUSIVE")
        await asyncio.sleep(STALL_SECONDS)


async def _reload_node(cluster: Cluster, dice: random.Random) -> None:
    config = dice.choice(cluster.nodes).folder / "config.yml"
    command = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "llm_server", "reload", "--config", config),
        cwd=REPOSITORY,
        stderr=asyncio.subprocess.PIPE,
    )
    _, said = await command.communicate()
    if command.returncode:
        raise BenchmarkFailed(f"A reload failed: {said.decode()}")


async def _flood(cluster: Cluster, dice: random.Random) -> None:
    await strain.flood(dice.choice(cluster.nodes))


async def _send_large_bodies(cluster: Cluster, dice: random.Random) -> None:
    await strain.large_bodies(dice.choice(cluster.nodes))


async def _stall(tree: ProcessTree) -> None:
    tree.signal_all(signal.SIGSTOP)
    try:
        await asyncio.sleep(STALL_SECONDS)
    finally:
        tree.signal_all(signal.SIGCONT)


FAULTS = {
    "engine-kill": Fault(_kill_engine),
    # On waking, it reads requests that were given up on before it sees their connections closed.
    "engine-stall": Fault(_stall_engine, may_overfill=True),
    "worker-kill": Fault(_kill_worker),
    "node-kill": Fault(_kill_node),
    "node-sigterm": Fault(_terminate_node),
    "redis-restart": Fault(_restart_redis, may_overfill=True),
    "redis-stall": Fault(_stall_redis, may_overfill=True),
    "sqlite-lock": Fault(_lock_database),
    "node-reload": Fault(_reload_node, is_harmless=True),
    "flood": Fault(_flood, is_harmless=True),
    "large-bodies": Fault(_send_large_bodies, is_harmless=True),
}
