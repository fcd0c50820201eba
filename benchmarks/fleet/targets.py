"""Set our figures against the best peer's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.fleet.figures import Figures, ratio
from benchmarks.fleet.lineup import PEERS
from benchmarks.fleet.scenes import SCENES

Results = dict[str, dict[str, Figures]]  # scene, then gateway
_MORE_IS_BETTER = {"agent_tokens", "agent_turns", "least_served"}
_NO_HARM = 1.05


@dataclass(frozen=True)
class Verdict:
    scene: str
    measure: str
    gateway: str
    against: str
    ratio: float
    target: float
    is_floor: bool
    met: bool


def verdicts(results: Results) -> Iterator[Verdict]:
    for scene, by_gateway in results.items():
        for measure, target in SCENES[scene].targets.items():
            yield from _against_peers(scene, measure, target, by_gateway)
        for name in by_gateway.keys() - PEERS if SCENES[scene].coders else ():
            bound = SCENES[scene].longest_wait
            value = by_gateway[name].longest_wait / bound
            yield Verdict(scene, "longest_wait", name, f"{bound:g} s", value, 1, False, value <= 1)
        if (fewer := SCENES[scene].improves_on) in results:
            for name in (name for name in by_gateway if name not in PEERS):
                value = ratio(by_gateway[name].mean, results[fewer][name].mean)
                against, met = f"itself in {fewer}", value <= _NO_HARM
                yield Verdict(scene, "mean", name, against, value, _NO_HARM, False, met)


def _against_peers(
    scene: str, measure: str, target: float, by_gateway: dict[str, Figures]
) -> Iterator[Verdict]:
    values = {name: getattr(figures, measure) for name, figures in by_gateway.items()}
    peers = [name for name in values if name in PEERS and not math.isnan(values[name])]
    if not peers:
        return
    is_floor = measure in _MORE_IS_BETTER
    best = (max if is_floor else min)(peers, key=values.__getitem__)
    for name in (name for name in values if name not in PEERS):
        value = ratio(values[name], values[best])
        met = value >= target if is_floor else value <= target
        yield Verdict(scene, measure, name, best, value, target, is_floor, met)
