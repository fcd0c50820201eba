"""Mix every API, disconnects, faults and strain on two nodes; then check that it all adds up."""

import argparse
import asyncio
import functools
import random
import time
from collections.abc import Iterator, Sequence

from benchmarks.harness.bench import Bench, progress, run
from benchmarks.harness.client import Reply
from benchmarks.harness.load import Crowd
from benchmarks.harness.report import markdown_table
from benchmarks.soaking.audit import Check, audit
from benchmarks.soaking.cluster import Cluster
from benchmarks.soaking.faults import FAULTS, Window
from benchmarks.soaking.traffic import USERS, Traffic

CALM_SECONDS = 8


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    add = parser.add_argument
    add("--seconds", type=float, default=300, help="no fault begins after this (default: 300)")
    add("--faults", nargs="*", choices=FAULTS, default=list(FAULTS), help="(default: all)")
    add("--seed", type=int, default=0, help="for the order of faults and the mix of requests")
    return parser.parse_args()


def in_shuffled_rounds(names: Sequence[str], dice: random.Random) -> Iterator[str]:
    while names:
        yield from dice.sample(names, len(names))


async def inflict_faults(options: argparse.Namespace, cluster: Cluster) -> list[Window]:
    dice, started = random.Random(options.seed), time.monotonic()
    end = started + options.seconds
    windows = []
    for name in in_shuffled_rounds(options.faults, dice):
        if time.monotonic() + CALM_SECONDS > end:
            break
        await asyncio.sleep(CALM_SECONDS)
        start = time.monotonic()
        progress(f"{start - started:4.0f} s  {name}")
        await FAULTS[name].inflict(cluster, dice)
        windows.append(Window(name, start, time.monotonic()))
    await asyncio.sleep(max(0, end - time.monotonic()))
    return windows


def fault_table(windows: Sequence[Window], replies: Sequence[Reply]) -> str:
    """What clients saw of the requests that ended during each fault, or in the calm after it."""
    rows = []
    for name in sorted({window.fault for window in windows}):
        own = [window for window in windows if window.fault == name]
        ended = [
            reply
            for reply in replies
            if any(each.start <= reply.ended_at < each.end + CALM_SECONDS for each in own)
        ]
        right = sum(reply.is_right for reply in ended)
        told = sum(reply.answered for reply in ended) - right
        cut = sum(not reply.answered and reply.error is not None for reply in ended)
        rows.append([name, *(f"{count:,}" for count in (len(own), right, told, cut))])
    header = ["fault", "times", "right replies", "told of an error", "no or lost connection"]
    return markdown_table(header, rows)


def check_table(checks: Sequence[Check]) -> str:
    rows = (
        [each.claim, each.observed, f"FAILED ({len(each.violations)})" if each.violations else "ok"]
        for each in checks
    )
    return markdown_table(["check", "observed", "result"], rows)


async def soak(options: argparse.Namespace, bench: Bench) -> bool:
    cluster = Cluster(bench)
    await cluster.start()
    traffic = Traffic(cluster, options.seed)
    async with Crowd() as crowd:
        crowd.add(map(traffic.user, range(USERS)))
        windows = await inflict_faults(options, cluster)
        traffic.stopping = True
        await crowd.finish()
    checks = await audit(cluster, traffic, windows)
    print(fault_table(windows, traffic.replies), check_table(checks), sep="\n\n", flush=True)
    for check in checks:
        for violation in check.violations[:10]:
            progress(f"{check.claim}: {violation}")
    return not any(check.violations for check in checks)


if __name__ == "__main__":
    run(functools.partial(soak, parse_options()))
