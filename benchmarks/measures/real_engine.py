"""What we take from a real engine's speed."""

import statistics
import time

import orjson

from benchmarks.harness.bench import Bench
from benchmarks.harness.errors import BenchmarkFailed
from benchmarks.harness.gateways import backend, launch_ours
from benchmarks.harness.processes import REPOSITORY, free_port
from benchmarks.measures.findings import Finding

START_SCRIPT = REPOSITORY / "tests/support/real_engines/start-llama.sh"
TOKENS = 64
# Counting never stops early, and leaves greedy decoding no near ties to break differently.
_REQUEST = {
    "prompt": ", ".join(map(str, range(1, 21))) + ",",
    "max_tokens": TOKENS,
    "temperature": 0,
    "stream": True,
}


async def llama(bench: Bench, seconds: float) -> list[Finding]:
    """Tokens per second through us against direct, on llama.cpp."""
    port = free_port()
    direct = f"http://127.0.0.1:{port}"
    log = bench.new_folder("llama") / "llama-server.log"
    engine = bench.launch(["bash", START_SCRIPT, port], log, bench.load_core)
    await engine.wait_ready(lambda: bench.is_ok(f"{direct}/health"), seconds=600)
    gateway = launch_ours(bench, [backend(direct, slots=1)])
    through = gateway.client.url
    await gateway.tree.wait_ready(lambda: bench.is_ok(f"{through}/health"))

    expected = await _stream(bench, direct)  # which also fills the engine's prompt cache
    await _stream(bench, through)
    rates: dict[str, list[float]] = {direct: [], through: []}
    for turn in range(max(1, round(2 * seconds))):
        for url in (direct, through) if turn % 2 else (through, direct):
            started = time.monotonic()
            text = await _stream(bench, url)
            rates[url].append(TOKENS / (time.monotonic() - started))
            if text != expected:
                raise BenchmarkFailed(f"Expected {expected!r} from {url}, but got {text!r}")
    kept = statistics.median(a / b for a, b in zip(rates[through], rates[direct], strict=True))
    return [
        Finding("llama.cpp tokens per second, direct", statistics.median(rates[direct])),
        Finding("… through us", statistics.median(rates[through])),
        Finding("… lost, median of paired replies", (1 - kept) * 100, "%", at_most=3),
    ]


async def _stream(bench: Bench, url: str) -> str:
    text, finish_reason = "", None
    once = {"Connection": "close"}  # llama-server may close a kept connection just as it is reused
    async with bench.http.post(f"{url}/v1/completions", json=_REQUEST, headers=once) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                for choice in orjson.loads(line[6:]).get("choices", ()):
                    text += choice["text"]
                    finish_reason = choice.get("finish_reason") or finish_reason
    if finish_reason != "length":
        raise BenchmarkFailed(f"{url} gave {response.status} and fewer than {TOKENS} tokens.")
    return text
