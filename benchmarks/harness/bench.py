"""The setting of a run: its scratch folder, its cores, and the processes it must stop."""

import asyncio
import contextlib
import itertools
import os
import resource
import shutil
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.harness.errors import BenchmarkFailed
from benchmarks.harness.processes import REPOSITORY, ProcessTree

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llm-server-benchmarks"


class Bench:
    def __init__(self, folder: Path, http: aiohttp.ClientSession) -> None:
        self.folder = folder
        self.http = http
        cores = sorted(os.sched_getaffinity(0))
        self.all_cores = set(cores)
        self.gateway_core = {cores[-1]}
        self.load_core = {cores[0]}
        self._serials = itertools.count(1)
        self._started: list[ProcessTree] = []

    def pin_load_generator(self) -> None:
        os.sched_setaffinity(0, self.load_core)

    def new_folder(self, name: str) -> Path:
        folder = self.folder / f"{name}-{next(self._serials)}"
        folder.mkdir()
        return folder

    def launch(
        self,
        command: Sequence[object],
        log: Path,
        cores: set[int],
        environment: Mapping[str, str] | None = None,
        cwd: Path = REPOSITORY,
    ) -> ProcessTree:
        try:
            tree = ProcessTree(command, log, cores, environment, cwd)
        except FileNotFoundError as error:
            raise BenchmarkFailed(f"{command[0]} is not installed.") from error
        self._started.append(tree)
        return tree

    @contextlib.asynccontextmanager
    async def scope(self) -> AsyncIterator[None]:
        """Stops what was launched inside, last first, so that a server goes before its Redis."""
        before = len(self._started)
        try:
            yield
        finally:
            async with contextlib.AsyncExitStack() as stack:
                for tree in self._started[before:]:
                    stack.push_async_callback(tree.stop)
                del self._started[before:]

    async def is_ok(self, url: str) -> bool:
        try:
            async with self.http.get(url, timeout=aiohttp.ClientTimeout(5)) as response:
                await response.read()
                return response.status == 200
        except (aiohttp.ClientError, TimeoutError):
            return False


def progress(message: str) -> None:
    """Stdout is kept for the report."""
    print(message, file=sys.stderr, flush=True)


def run(program: Callable[[Bench], Awaitable[bool]]) -> None:
    """Runs `program` and exits, with 0 if it returned true. A failed run keeps its logs."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    folder = Path(tempfile.mkdtemp(prefix="llm-bench-"))
    passed = False
    try:
        passed = uvloop.run(_supervise(program, folder))
    except BenchmarkFailed as error:
        progress(f"Failed: {error}")
    except (KeyboardInterrupt, asyncio.CancelledError):
        progress("Interrupted.")
    finally:
        if passed:
            shutil.rmtree(folder)
        else:
            progress(f"Logs and data are in {folder}")
    sys.exit(0 if passed else 1)


async def _supervise(program: Callable[[Bench], Awaitable[bool]], folder: Path) -> bool:
    task = asyncio.current_task()
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    # Idle connections are dropped before any gateway would drop them, so none is reused stale.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
    async with aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(600),
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as http:
        bench = Bench(folder, http)
        async with bench.scope():
            return await program(bench)
