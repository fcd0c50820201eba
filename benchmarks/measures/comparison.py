"""The measures on which we stand beside the peers, their targets and their table."""

import math
import statistics
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.harness.chart import Panel
from benchmarks.harness.engine import Engine
from benchmarks.harness.gateways import OURS, Gateway
from benchmarks.harness.jobs import Api, Job
from benchmarks.harness.report import markdown_table, number
from benchmarks.measures import costs

LITELLM, SMG = "litellm", "smg"
Samples = dict[str, dict[str, list[float]]]  # measure, then gateway, then one figure a turn


@dataclass(frozen=True)
class Trial:
    gateway: Gateway
    engine: Engine
    seconds: float
    launch_seconds: float


@dataclass(frozen=True)
class Target:
    peer: str
    share: float  # of the peer's figure, at most

    def verdict(self, values: dict[str, float]) -> str:
        if not {OURS, self.peer} <= values.keys():
            return ""
        is_met = values[OURS] <= self.share * values[self.peer]
        wanted = f"{self.share:g}×" if self.share > 1 else f"1/{1 / self.share:g} of"
        return f"{wanted} {self.peer}: {'met' if is_met else 'MISSED'}"


@dataclass(frozen=True)
class Measure:
    title: str
    conditions: str
    unit: str
    target: Target | None
    take: Callable[[Trial], Awaitable[float]]
    is_timed: bool = True  # whether it loads the gateway for `Trial.seconds`
    only_ours: bool = False  # The peers would pass it on to a route that the engine lacks.


async def _launch_seconds(trial: Trial) -> float:
    return trial.launch_seconds


async def _turn_on(api: Api, trial: Trial) -> float:
    return await costs.cpu_ms_per_turn(trial.gateway, api)


async def _mean_delay(trial: Trial) -> float:
    return statistics.fmean(await costs.token_delays_ms(trial.gateway, trial.engine, trial.seconds))


async def _worst_delay(trial: Trial) -> float:
    delays = await costs.token_delays_ms(trial.gateway, trial.engine, trial.seconds)
    return statistics.quantiles(delays, n=100)[-1]


MEASURES = {
    "request": Measure(
        "CPU per request",
        "16 tokens, blocking, 32 at a time",
        "ms",
        None,
        lambda trial: costs.cpu_ms_per_request(trial.gateway, Job(), trial.seconds),
    ),
    "chat": Measure(
        "CPU per long chat",
        "32 KB in 41 messages",
        "ms",
        None,
        lambda trial: costs.cpu_ms_per_request(
            trial.gateway, Job(prompt_chars=32_000, messages=41), trial.seconds
        ),
    ),
    "turn": Measure(
        "CPU per agent's turn",
        "400 KB, 300 messages, 40 tools, streamed",
        "ms",
        Target(SMG, 2),
        lambda trial: costs.cpu_ms_per_turn(trial.gateway, Api.CHAT_STREAM),
    ),
    **{
        f"turn-{name.lower()}": Measure(
            f"… on the {name} route", "the same", "ms", None, partial(_turn_on, api), only_ours=True
        )
        for name, api in (("Anthropic", Api.MESSAGES_STREAM), ("Responses", Api.RESPONSES_STREAM))
    },
    "blocking": Measure(
        "CPU per blocking reply",
        "200 tokens, 10 ms apart",
        "ms",
        None,
        lambda trial: costs.cpu_ms_per_request(
            trial.gateway, Job(tokens=200, pace_ms=10), trial.seconds
        ),
    ),
    "token": Measure(
        "CPU per token",
        f"100 SSE streams, a token every {costs.TOKEN_PACE_MS} ms",
        "µs",
        None,
        lambda trial: costs.cpu_us_per_token(
            trial.gateway, trial.engine, Job(Api.CHAT_STREAM), trial.seconds
        ),
    ),
    "delay": Measure("A token's mean delay", "the same streams", "ms", None, _mean_delay),
    "worst-delay": Measure("… 99th percentile", "the same streams", "ms", None, _worst_delay),
    "latency": Measure(
        "Added median latency",
        "one request at a time",
        "ms",
        None,
        lambda trial: costs.added_latency_ms(trial.gateway, trial.engine, trial.seconds / 2),
    ),
    "memory": Measure(
        "Memory",
        "1,000 open streams",
        "MiB",
        Target(LITELLM, 1 / 2),
        lambda trial: costs.memory_mib_with_open_streams(trial.gateway, trial.engine, 1000),
        is_timed=False,
    ),
    "launch": Measure(
        "Launch to first answer",
        "new data folder",
        "s",
        Target(LITELLM, 1 / 3),
        _launch_seconds,
        is_timed=False,
    ),
}


def means(samples: Samples) -> dict[str, dict[str, float]]:
    return {
        measure: {
            gateway: statistics.fmean(turns or [math.nan]) for gateway, turns in by_gateway.items()
        }
        for measure, by_gateway in samples.items()
    }


def table(samples: Samples) -> str:
    gateways = list(next(iter(samples.values())))
    peers = [name for name in gateways if name != OURS] if OURS in gateways else []
    header = ["measure", *gateways, *(f"{peer} ÷ ours" for peer in peers)]
    header.append("target")
    rows = []
    for name, values in means(samples).items():
        measure = MEASURES[name]
        ratios = {peer: values[peer] / values[OURS] for peer in peers}
        row = [f"{measure.title} ({measure.conditions})"]
        row += [_cell(values[gateway], f" {measure.unit}") for gateway in gateways]
        row += [_cell(ratio, "×") for ratio in ratios.values()]
        row.append(measure.target.verdict(values) if measure.target else "")
        if measure.only_ours and (chat := means(samples).get("turn", {}).get(OURS)):
            row[-1] = f"1.5× the chat route: {'met' if values[OURS] <= 1.5 * chat else 'MISSED'}"
        rows.append(row)
    return markdown_table(header, rows)


def _cell(value: float, unit: str) -> str:
    return "" if math.isnan(value) else number(value) + unit


def panels(samples: Samples) -> list[Panel]:
    return [
        Panel(f"{MEASURES[name].title} ({MEASURES[name].conditions})", MEASURES[name].unit, values)
        for name, values in means(samples).items()
        if not MEASURES[name].only_ours
    ]
