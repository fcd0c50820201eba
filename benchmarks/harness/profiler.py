"""Sample our worker with py-spy while a measure runs."""

import asyncio
import collections
import contextlib
import signal
from collections.abc import AsyncIterator
from pathlib import Path

from benchmarks.harness.bench import progress
from benchmarks.harness.errors import BenchmarkFailed
from benchmarks.harness.gateways import Gateway


@contextlib.asynccontextmanager
async def profiled(py_spy: str, gateway: Gateway, output: Path) -> AsyncIterator[None]:
    """Writes folded stacks, which flamegraph.pl and speedscope read, and lists the hottest."""
    output.parent.mkdir(parents=True, exist_ok=True)
    output.unlink(missing_ok=True)
    worker = gateway.tree.workers(gateway.port)[0]
    spy = await asyncio.create_subprocess_exec(
        *(py_spy, "record", "--pid", str(worker.pid), "--output", output),
        *("--format", "raw", "--rate", "250", "--nonblocking", "--function"),
        stdout=asyncio.subprocess.DEVNULL,
    )
    try:
        await asyncio.sleep(0.5)  # for it to attach
        yield
    finally:
        if spy.returncode is None:
            spy.send_signal(signal.SIGINT)
        await spy.wait()
    if not output.exists():
        raise BenchmarkFailed("py-spy wrote no profile; it needs the right to trace processes.")
    progress(f"Profile in {output}; own time by function:")
    for function, share in _hottest(output):
        progress(f"  {share:5.1%}  {function}")


def _hottest(profile: Path) -> list[tuple[str, float]]:
    samples: collections.Counter[str] = collections.Counter()
    for line in profile.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        samples[stack.rpartition(";")[2]] += int(count)
    return [(function, count / samples.total()) for function, count in samples.most_common(20)]
