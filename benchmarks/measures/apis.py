"""The cost of a token in each streaming dialect."""

from benchmarks.harness.bench import Bench
from benchmarks.harness.jobs import Api, Job
from benchmarks.measures.costs import cpu_us_per_token
from benchmarks.measures.findings import Finding, ratio
from benchmarks.measures.setup import start_ours


async def apis(bench: Bench, seconds: float) -> list[Finding]:
    """CPU per token on the websocket and Kobold SSE, against the OpenAI stream."""
    gateway, engine = await start_ours(bench)
    base = await cpu_us_per_token(gateway, engine, Job(Api.CHAT_STREAM), seconds)
    findings = [Finding("CPU per token, OpenAI stream", base, "µs")]
    for name, api in (("websocket", Api.WEBSOCKET), ("Kobold SSE", Api.KOBOLD_STREAM)):
        for label, job in (
            (name, Job(api)),
            (f"{name} with 20 stop strings and a genkey", Job(api, stop_strings=20, genkey=True)),
        ):
            cost = await cpu_us_per_token(gateway, engine, job, seconds)
            findings += [
                Finding(f"CPU per token, {label}", cost, "µs"),
                ratio("… against the OpenAI stream", cost, base, at_most=1.6),
            ]
    return findings
