"""Measure llm-server where there is no peer to compare, each measure on a fresh server.

A missed target is reported; a wrong reply fails that measure, and the run once the rest are done.
"""

import argparse
import dataclasses
import functools
from pathlib import Path

from benchmarks.harness.bench import Bench, progress, run
from benchmarks.harness.errors import BenchmarkFailed
from benchmarks.harness.report import write_json
from benchmarks.measures.apis import apis
from benchmarks.measures.capacity import redis, workers
from benchmarks.measures.findings import Finding, table
from benchmarks.measures.handover import handover
from benchmarks.measures.long_queue import queue_cost, waiting
from benchmarks.measures.real_engine import llama
from benchmarks.measures.sizes import linear, prompt, reply, turn
from benchmarks.measures.wait_estimate import estimate

MEASURES = {
    "apis": apis,
    "prompt": prompt,
    "reply": reply,
    "turn": turn,
    "linear": linear,
    "handover": handover,
    "waiting": waiting,
    "queue-cost": queue_cost,
    "estimate": estimate,
    "workers": workers,
    "redis": redis,
    "llama": llama,
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.ours",
        description=__doc__,
        epilog="\n".join(f"{name:12}{measure.__doc__}" for name, measure in MEASURES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help="see below (default: all)")
    parser.add_argument("--seconds", type=float, default=4, help="of one sample (default: 4)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures")
    options = parser.parse_args()
    if unknown := set(options.measures) - set(MEASURES):
        parser.error(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(MEASURES)}")
    return options


async def measure_ours(options: argparse.Namespace, bench: Bench) -> bool:
    bench.pin_load_generator()
    names = options.measures or list(MEASURES)
    results: dict[str, list[Finding]] = {}
    for name in names:
        progress(f"{name}: {MEASURES[name].__doc__}")
        try:
            async with bench.scope():
                results[name] = await MEASURES[name](bench, options.seconds)
        except BenchmarkFailed as error:
            progress(f"  Failed: {error}")
    print(table(finding for findings in results.values() for finding in findings))
    if options.json:
        plain = {name: list(map(dataclasses.asdict, found)) for name, found in results.items()}
        write_json(options.json, findings=plain)
    return set(results) == set(names)


if __name__ == "__main__":
    run(functools.partial(measure_ours, parse_options()))
