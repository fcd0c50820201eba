"""Run llm-server, LiteLLM, SMG, vllm-router and nginx before one engine, and print their costs.

Each has one worker on one core; the engine and the load share another. Only ratios from one run on
otherwise idle cores mean anything. A missed target is reported; a wrong reply fails the run.
"""

import argparse
import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import gateways
from benchmarks.harness.bench import CACHE, Bench, progress, run
from benchmarks.harness.chart import bar_chart
from benchmarks.harness.engine import Engine, start_engine
from benchmarks.harness.gateways import BASELINE, OURS, Gateway, checkout_folder
from benchmarks.harness.peers import install_peers
from benchmarks.harness.profiler import profiled
from benchmarks.harness.report import number, write_json
from benchmarks.measures import comparison
from benchmarks.measures.comparison import MEASURES, Samples, Trial
from benchmarks.measures.costs import warm_up

GATEWAYS = (OURS, "litellm", "smg", "vllm-router", "nginx")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("--gateways", nargs="+", choices=GATEWAYS, default=list(GATEWAYS))
    add("--baseline", type=checkout_folder, metavar="DIR", help="also run this checkout of ours")
    add("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    add("--rounds", type=int, default=3, help="fresh starts of each gateway (default: 3)")
    add("--seconds", type=float, default=1, help="length of one turn (default: 1)")
    add("--turns", type=int, default=3, help="of each timed measure in a round (default: 3)")
    add("--peers-venv", type=Path, metavar="DIR", help="use these peers instead of installing")
    add("--json", type=Path, metavar="FILE", help="write every turn's figures")
    add("--svg", type=Path, metavar="FILE", help="write the chart")
    add("--py-spy", metavar="PATH", help="profile our worker with this py-spy; skews the figures")
    add("--profiles", type=Path, metavar="DIR", default=CACHE / "profiles", help="for --py-spy")
    options = parser.parse_args()
    if min(options.rounds, options.turns) < 1:
        parser.error("--rounds and --turns must be at least 1")
    return options


def launchers(
    bench: Bench, engine: Engine, venv: Path, baseline: Path
) -> dict[str, Callable[[], Gateway]]:
    cluster = [gateways.backend(engine.url)]
    return {
        OURS: lambda: gateways.launch_ours(bench, cluster),
        BASELINE: lambda: gateways.launch_ours(bench, cluster, checkout=baseline),
        "litellm": lambda: gateways.launch_litellm(bench, engine, venv),
        "vllm-router": lambda: gateways.launch_router(bench, [engine.url], venv, "vllm-router"),
        "smg": lambda: gateways.launch_router(bench, [engine.url], venv, "smg"),
        "nginx": lambda: gateways.launch_nginx(bench, [engine.url]),
    }


async def take_measures(
    options: argparse.Namespace, trials: dict[str, Trial], samples: Samples
) -> None:
    """In short turns: a shared machine's speed can halve from one ten seconds to the next."""
    for name, measure in ((name, MEASURES[name]) for name in options.measures):
        for _ in range(options.turns if measure.is_timed else 1):
            for gateway, trial in trials.items():
                if measure.only_ours and gateway not in (OURS, BASELINE):
                    continue
                async with contextlib.AsyncExitStack() as stack:
                    if options.py_spy and gateway == OURS and measure.is_timed:
                        output = options.profiles / f"{name}.folded"
                        profile = profiled(options.py_spy, trial.gateway, output)
                        await stack.enter_async_context(profile)
                    value = await measure.take(trial)
                samples[name][gateway].append(value)
                progress(f"  {gateway} {name}: {number(value)} {measure.unit}")


async def compare(options: argparse.Namespace, bench: Bench) -> bool:
    names: list[str] = options.gateways + ([BASELINE] if options.baseline else [])
    venv = options.peers_venv or install_peers(names)
    bench.pin_load_generator()
    engine = await start_engine(bench)
    launch = launchers(bench, engine, venv.absolute(), options.baseline)
    samples: Samples = {measure: {name: [] for name in names} for measure in options.measures}
    for round_index in range(options.rounds):
        progress(f"Round {round_index + 1} of {options.rounds}")
        first = round_index % len(names)  # so that none always follows the same neighbour's load
        async with bench.scope():
            trials = {}
            for name in names[first:] + names[:first]:
                gateway = launch[name]()
                trials[name] = Trial(gateway, engine, options.seconds, await gateway.first_answer())
                await warm_up(gateway)
            await take_measures(options, trials, samples)
    print(comparison.table(samples))
    if options.json:
        units = {measure: MEASURES[measure].unit for measure in samples}
        write_json(options.json, units=units, means=comparison.means(samples), samples=samples)
    if options.svg:
        options.svg.write_text(bar_chart(comparison.panels(samples), highlight=OURS))
    return True


if __name__ == "__main__":
    run(functools.partial(compare, parse_options()))
