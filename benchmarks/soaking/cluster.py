"""Two nodes, their Redis and their engines, each of which can be started again in its place."""

from pathlib import Path

from benchmarks.harness.bench import Bench
from benchmarks.harness.engine import Engine, start_engine
from benchmarks.harness.gateways import Gateway, backend, launch_ours
from benchmarks.harness.processes import ProcessTree, free_port
from benchmarks.harness.redis_server import redis_url, start_redis

NODES, WORKERS, ENGINES, SLOTS = 2, 2, 3, 6


class Cluster:
    redis: ProcessTree

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._redis_port = free_port()
        self.redis_url = redis_url(self._redis_port)
        self.engines: list[Engine] = []
        self.every_engine_started: list[Engine] = []
        self.nodes: list[Gateway] = []

    async def start(self) -> None:
        await self.start_redis()
        self.engines = [await self._start_engine() for _ in range(ENGINES)]
        self.nodes = [await self._start_node() for _ in range(NODES)]

    async def start_redis(self) -> None:
        self.redis = await start_redis(self._bench, self._redis_port, self._bench.all_cores)

    async def restart_engine(self, engine: Engine) -> None:
        self.engines[self.engines.index(engine)] = await self._start_engine(engine.port)

    async def restart_node(self, node: Gateway) -> None:
        self.nodes[self.nodes.index(node)] = await self._start_node(node.folder, node.port)

    async def _start_engine(self, port: int | None = None) -> Engine:
        engine = await start_engine(self._bench, port, self._bench.all_cores)
        self.every_engine_started.append(engine)
        return engine

    async def _start_node(self, folder: Path | None = None, port: int | None = None) -> Gateway:
        node = launch_ours(
            self._bench,
            [backend(engine.url, SLOTS) for engine in self.engines],
            cores=self._bench.all_cores,
            folder=folder,
            port=port,
            workers=WORKERS,
            redis_url=self.redis_url,
        )
        await node.tree.wait_ready(lambda: self._bench.is_ok(f"{node.client.url}/health"))
        return node


def database_of(node: Gateway) -> Path:
    return node.folder / "llm-server.db"
