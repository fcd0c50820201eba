"""The cost of a token in each streaming dialect."""

import statistics

from benchmarks.harness.bench import Bench
from benchmarks.harness.jobs import Api, Job
from benchmarks.measures.costs import cpu_us_per_token
from benchmarks.measures.findings import Finding, ratio
from benchmarks.measures.setup import start_ours

_TURNS = 3
_BASE = "OpenAI stream"
_JOBS = {
    _BASE: Job(Api.CHAT_STREAM),
    "Anthropic Messages": Job(Api.MESSAGES_STREAM),
    "OpenAI Responses": Job(Api.RESPONSES_STREAM),
    "Ollama": Job(Api.OLLAMA_STREAM),
    "Kobold SSE": Job(Api.KOBOLD_STREAM),
    "websocket": Job(Api.WEBSOCKET),
    "websocket with 20 stop strings": Job(Api.WEBSOCKET, stop_strings=20, genkey=True),
}


async def apis(bench: Bench, seconds: float) -> list[Finding]:
    """CPU per token in each streaming dialect, against the OpenAI stream."""
    gateway, engine = await start_ours(bench)
    costs: dict[str, list[float]] = {name: [] for name in _JOBS}
    for _ in range(_TURNS):  # in turns, since a shared machine's speed drifts
        for name, job in _JOBS.items():
            costs[name].append(await cpu_us_per_token(gateway, engine, job, seconds))
    means = {name: statistics.fmean(turns) for name, turns in costs.items()}
    findings = [Finding(f"CPU per token, {_BASE}", base := means.pop(_BASE), "µs")]
    for name, cost in means.items():
        findings += [
            Finding(f"CPU per token, {name}", cost, "µs"),
            ratio("… against the OpenAI stream", cost, base, at_most=1.3),
        ]
    return findings
