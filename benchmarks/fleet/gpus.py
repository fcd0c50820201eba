"""Run a scene's modelled GPUs as a process of their own, and read their counters."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.fleet.scenes import GPUS
from benchmarks.harness.bench import Bench
from benchmarks.harness.processes import free_port


@dataclass(frozen=True)
class Gpus:
    bench: Bench
    urls: list[str]
    lateness_file: Path

    async def are_up(self) -> bool:
        return all([await self.bench.is_ok(f"{url}/health") for url in self.urls])

    async def counters(self) -> list[Counter[str]]:
        counters = []
        for url in self.urls:
            async with self.bench.http.get(f"{url}/_sim") as response:
                counters.append(Counter[str](await response.json()))
        return counters

    def lateness(self) -> list[tuple[float, float]]:
        *lines, _unfinished = self.lateness_file.read_text().split("\n")
        return [(float(at), float(late)) for at, late in map(str.split, lines)]


async def start_gpus(bench: Bench, kinds: Sequence[str]) -> Gpus:
    folder = bench.new_folder("gpus")
    ports: set[int] = set()
    while len(ports) < len(kinds):  # a port that nothing has bound yet can be offered twice
        ports.add(free_port())
    gpus = Gpus(bench, [f"http://127.0.0.1:{port}" for port in ports], folder / "lateness.txt")
    keys = [{"port": port, **GPUS[kind]} for port, kind in zip(ports, kinds, strict=True)]
    command = [sys.executable, "-m", "benchmarks.fleet.serve", json.dumps(keys)]
    command += ["--lateness", str(gpus.lateness_file)]
    await bench.launch(command, folder / "gpus.log", bench.all_cores).wait_ready(gpus.are_up)
    return gpus
