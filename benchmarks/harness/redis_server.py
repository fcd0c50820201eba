"""A Redis of the benchmark's own, and what any Redis says it has done."""

import shutil
from dataclasses import dataclass

from redis.asyncio import Redis
from redis.exceptions import RedisError

from benchmarks.harness.bench import Bench
from benchmarks.harness.processes import ProcessTree


def redis_url(port: int) -> str:
    return f"redis://127.0.0.1:{port}/0"


async def start_redis(bench: Bench, port: int, cores: set[int]) -> ProcessTree:
    """It saves nothing, so it always starts empty."""
    folder = bench.new_folder("redis")
    program = shutil.which("valkey-server") or "redis-server"
    command = [program, "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder]
    tree = bench.launch(command, folder / "redis.log", cores)

    async def answers() -> bool:
        try:
            async with Redis.from_url(redis_url(port)) as redis:
                return bool(await redis.ping())
        except RedisError:
            return False

    await tree.wait_ready(answers)
    return tree


@dataclass(frozen=True)
class RedisWork:
    script_calls: int
    script_microseconds: int
    commands: int  # those inside scripts too
    socket_reads: int  # about one per round trip

    @classmethod
    async def so_far(cls, url: str) -> "RedisWork":
        async with Redis.from_url(url) as redis:
            commands, totals = await redis.info("commandstats"), await redis.info("stats")
        scripts = [
            stats
            for name, stats in commands.items()
            if name.startswith(("cmdstat_eval", "cmdstat_fcall"))
        ]
        return cls(
            sum(stats["calls"] for stats in scripts),
            sum(stats["usec"] for stats in scripts),
            totals["total_commands_processed"],
            totals["total_reads_processed"],
        )

    def __sub__(self, earlier: "RedisWork") -> "RedisWork":
        return RedisWork(
            self.script_calls - earlier.script_calls,
            self.script_microseconds - earlier.script_microseconds,
            self.commands - earlier.commands,
            self.socket_reads - earlier.socket_reads,
        )
