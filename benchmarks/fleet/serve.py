"""Serve modelled GPUs on loopback, all in one process."""

import argparse
import asyncio
import json
import os
import zlib
from pathlib import Path
from typing import Any

import uvloop
from aiohttp import web

from benchmarks.fleet.gpu import CONTEXT, Gpu
from benchmarks.fleet.lateness import watch_lateness


class GpuWithTokenIds(Gpu):
    """The plain one calls every token 1, so to a router that compares ids all prompts are alike."""

    async def tokenize(self, request: web.Request) -> web.Response:
        words = (await request.json())["prompt"].encode().split()
        ids = [zlib.crc32(word) % 100_000 for word in words]
        return web.json_response({"count": len(ids), "max_model_len": CONTEXT, "tokens": ids})


async def serve(kind: type[Gpu], gpus: list[dict[str, Any]], lateness: Path) -> None:
    with lateness.open("w", buffering=1) as file:
        await asyncio.gather(
            watch_lateness(lambda at, late: file.write(f"{at} {late}\n")),
            *(kind(**keys).serve() for keys in gpus),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet.serve", description=__doc__)
    add = parser.add_argument
    add("gpus", type=json.loads, help='[{"port": P, ...}, ...], with the fields of Gpu')
    add("--lateness", type=Path, default=Path(os.devnull), help="file for the loop's lateness")
    add("--token-ids", action="store_true", help="tokenize different words to different ids")
    options = parser.parse_args()
    uvloop.run(serve(GpuWithTokenIds if options.token_ids else Gpu, options.gpus, options.lateness))
