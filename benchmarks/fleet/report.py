"""The results as tables, chart panels and JSON."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from benchmarks.fleet.figures import Figures
from benchmarks.fleet.scenes import SCENES, Scene
from benchmarks.fleet.targets import Results, verdicts
from benchmarks.harness.chart import Panel
from benchmarks.harness.report import markdown_table, number

_TIMES = {"mean": "mean reply", "p95": "p95 reply", "first_token_p95": "p95 first token"}
_CODERS = {
    "agent_turns": "agents' turns a second",
    "least_served": "those of the least served coder",
    "longest_wait": "a turn's longest wait, s",
}
_TITLES = {**_TIMES, **_CODERS, "agent_tokens": "agent's tokens"}
_TOO_LATE = 0.003  # on average; a fifth of the fastest GPU's step


def text(results: Results) -> str:
    parts = [part for item in results.items() for part in _scene(*item)]
    rows = [
        [
            *(verdict.scene, _TITLES[verdict.measure], verdict.gateway, verdict.against),
            number(verdict.ratio),
            f"{'≥' if verdict.is_floor else '≤'} {verdict.target}",
            "met" if verdict.met else "MISSED",
        ]
        for verdict in verdicts(results)
    ]
    if rows:
        header = ["scene", "measure", "gateway", "against", "ratio", "target", "verdict"]
        parts += ["## Targets", markdown_table(header, rows)]
    return "\n\n".join(parts)


def _scene(name: str, by_gateway: dict[str, Figures]) -> Iterator[str]:
    scene = SCENES[name]
    load = f"{scene.members} members pausing {scene.pause} s"
    agent = f"; an agent with {scene.agent_replies} replies going" if scene.agent_replies else ""
    agent += f"; coders with {scene.coders} sessions" if scene.coders else ""
    yield f"## {name}: {', '.join(scene.gpus)}; {load}{agent}"
    rows = [_cells(gateway, figures, scene) for gateway, figures in by_gateway.items()]
    yield markdown_table(list(rows[0]), [list(row.values()) for row in rows])
    for gateway, figures in by_gateway.items():
        for kind, replies in (("wrong replies", figures.wrong), ("errors", figures.errors)):
            if replies:
                yield f"{gateway} gave {len(replies)} {kind}. The first: {replies[0]}"
        if figures.cut_off:
            yield f"{gateway} left {figures.cut_off} replies unfinished; each counts at its age."
    if any(max(f.gpus_late[0], f.load_late[0]) > _TOO_LATE for f in by_gateway.values()):
        yield "The event loops ran late: the machine was too busy for these figures to be trusted."


def _cells(gateway: str, figures: Figures, scene: Scene) -> dict[str, str]:
    return {
        "gateway": gateway,
        **{title: f"{number(getattr(figures, name))} s" for name, title in _TIMES.items()},
        "replies": number(figures.finished),
        **({_TITLES["agent_tokens"]: number(figures.agent_tokens)} if scene.agent_replies else {}),
        **{
            title: number(getattr(figures, name)) for name, title in _CODERS.items() if scene.coders
        },
        "errors": number(len(figures.errors)),
        "cache hits, %": _percents([figures.cache_hit_rate]),
        "by GPU": _percents(figures.cache_hit_rates),
        "replies by GPU, %": _percents(figures.shares),
        "GPUs late, ms (mean, p99)": _milliseconds(figures.gpus_late),
        "load late": _milliseconds(figures.load_late),
    }


def _percents(shares: list[float]) -> str:
    return " / ".join("-" if math.isnan(share) else f"{share * 100:.0f}" for share in shares)


def _milliseconds(seconds: tuple[float, ...]) -> str:
    return ", ".join(f"{value * 1e3:.1f}" for value in seconds)


def panels(results: Results) -> list[Panel]:
    """Only the times that have a target, since the chart says that shorter is better."""
    found = []
    for scene, by_gateway in results.items():
        for measure in (measure for measure in SCENES[scene].targets if measure in _TIMES):
            values = {name: getattr(figures, measure) for name, figures in by_gateway.items()}
            if known := {name: value for name, value in values.items() if not math.isnan(value)}:
                title = f"{scene} ({', '.join(SCENES[scene].gpus)}): {_TIMES[measure]}"
                found.append(Panel(title, "s", known))
    return found


def as_json(results: Results) -> dict[str, Any]:
    scenes = {name: SCENES[name] for name in results}
    return dict(_plain({"scenes": scenes, "figures": results, "targets": [*verdicts(results)]}))


def _plain(value: Any) -> Any:
    """JSON has no NaN."""
    if dataclasses.is_dataclass(value):
        return _plain(vars(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value
