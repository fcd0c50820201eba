"""Serve modelled GPUs on loopback, all in one process."""

import argparse
import asyncio
import json
import os
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.fleet.chat_gpu import ChatGpu
from benchmarks.fleet.gpu import Gpu
from benchmarks.fleet.lateness import watch_lateness


async def serve(gpus: list[dict[str, Any]], lateness: Path) -> None:
    with lateness.open("w", buffering=1) as file:
        await asyncio.gather(
            watch_lateness(lambda at, late: file.write(f"{at} {late}\n")),
            *((ChatGpu if "context" in keys else Gpu)(**keys).serve() for keys in gpus),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet.serve", description=__doc__)
    add = parser.add_argument
    add("gpus", type=json.loads, help='[{"port": P, ...}, ...], with the fields of Gpu or ChatGpu')
    add("--lateness", type=Path, default=Path(os.devnull), help="file for the loop's lateness")
    options = parser.parse_args()
    uvloop.run(serve(options.gpus, options.lateness))
