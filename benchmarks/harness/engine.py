"""Run the stand-in engine as a process of its own."""

import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.bench import Bench
from benchmarks.harness.client import Client
from benchmarks.harness.processes import ProcessTree, free_port
from benchmarks.standin.records import Record, read_records


@dataclass(frozen=True)
class Engine:
    port: int
    tree: ProcessTree
    direct: Client
    records_file: Path

    @property
    def url(self) -> str:
        return self.direct.url

    def records(self) -> list[Record]:
        return read_records(self.records_file)

    async def release_held_streams(self) -> None:
        async with self.direct.http.post(f"{self.url}/release") as response:
            response.raise_for_status()


async def start_engine(
    bench: Bench, port: int | None = None, cores: set[int] | None = None
) -> Engine:
    port = port or free_port()
    folder = bench.new_folder("engine")
    records = folder / "records.txt"
    command = [sys.executable, "-m", "benchmarks.standin", "--port", port, "--records", records]
    tree = bench.launch(command, folder / "engine.log", cores or bench.load_core)
    engine = Engine(port, tree, Client(bench.http, port), records)
    await tree.wait_ready(lambda: bench.is_ok(f"{engine.url}/health"))
    return engine
