"""Run llm-server, nginx, vllm-router and SMG before modelled GPUs, and print how long members wait.

Each gateway gets fresh GPUs and the same seeded load. llm-server is given only the GPUs' URLs, and
llm-server-slots their true slots too. A missed target or a peer's error is reported; a wrong reply,
or an error of ours, fails the run.
"""

import argparse
import asyncio
import functools
from pathlib import Path

from benchmarks.fleet import report
from benchmarks.fleet.lineup import OUR_SETUPS, PEERS, Lineup, baselines
from benchmarks.fleet.scenes import SCENES
from benchmarks.fleet.targets import Results
from benchmarks.fleet.traces import drawn_traces, read_traces
from benchmarks.fleet.trial import set_up
from benchmarks.harness.bench import Bench, progress, run
from benchmarks.harness.chart import bar_chart
from benchmarks.harness.gateways import OURS, checkout_folder
from benchmarks.harness.peers import install_peers
from benchmarks.harness.report import number, write_json

GATEWAYS = (*OUR_SETUPS, *PEERS)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet", description=__doc__)
    add = parser.add_argument
    add("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    add("--gateways", nargs="+", choices=GATEWAYS, default=list(GATEWAYS))
    add("--baseline", type=checkout_folder, metavar="DIR", help="also run this checkout of ours")
    add("--warm-up", type=float, help="seconds before the window (default: the scene's)")
    add("--seconds", type=float, help="length of the window (default: the scene's)")
    add("--seed", type=int, default=1, help="of prompts, pauses and addresses (default: 1)")
    add("--parallel", type=int, default=1, metavar="N", help="trials at once (default: 1)")
    add("--traces", type=read_traces, metavar="FILE", help=f"real sessions. {read_traces.__doc__}")
    add("--peers-venv", type=Path, metavar="DIR", help="use these peers instead of installing")
    add("--json", type=Path, metavar="FILE", help="write the figures")
    add("--svg", type=Path, metavar="FILE", help="write the chart")
    options = parser.parse_args()
    if options.parallel < 1 or min(options.seconds or 0, options.warm_up or 0) < 0:
        parser.error("--parallel must be positive, and --seconds and --warm-up not negative")
    return options


async def run_trials(options: argparse.Namespace, bench: Bench) -> Results:
    names = options.gateways + (baselines(options.gateways) if options.baseline else [])
    lineup = Lineup((options.peers_venv or install_peers(names)).absolute(), options.baseline)
    bench.gateway_core = bench.all_cores  # CPU is not measured, and a wait for one core would be
    results: Results = {scene: {} for scene in options.scenes}
    plan = [(scene, name) for scene in results for name in dict.fromkeys(names)]
    traces = options.traces or drawn_traces()
    # In waves, so that no gateway's launch falls into another's window.
    for first in range(0, len(plan), options.parallel):
        wave = plan[first : first + options.parallel]
        async with bench.scope():
            trials = [
                await set_up(bench, lineup, name, SCENES[scene], options.seed)
                for scene, name in wave
            ]
            outcomes = await asyncio.gather(
                *(
                    trial.run(options.seed, options.warm_up, options.seconds, traces)
                    for trial in trials
                )
            )
        for (scene, name), figures in zip(wave, outcomes, strict=True):
            results[scene][name] = figures
            progress(f"{scene}, {name}: mean reply {number(figures.mean)} s")
    return results


async def fleet(options: argparse.Namespace, bench: Bench) -> bool:
    results = await run_trials(options, bench)
    print(report.text(results))
    if options.json:
        settings = {key: vars(options)[key] for key in ("warm_up", "seconds", "seed", "parallel")}
        write_json(options.json, **settings, **report.as_json(results))
    if options.svg and (panels := report.panels(results)):
        options.svg.write_text(bar_chart(panels, highlight=OURS))
    return not any(
        figures.wrong or (figures.errors and name in OUR_SETUPS)
        for by_gateway in results.values()
        for name, figures in by_gateway.items()
    )


if __name__ == "__main__":
    run(functools.partial(fleet, parse_options()))
