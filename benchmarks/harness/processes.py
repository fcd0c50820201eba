"""Start, weigh and stop a process together with its descendants."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path

import psutil

from benchmarks.harness.errors import BenchmarkFailed

REPOSITORY = Path(__file__).resolve().parents[2]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def wait_until(
    condition: Callable[[], Awaitable[bool]], seconds: float, every: float = 0.05
) -> bool:
    deadline = time.monotonic() + seconds
    while not await condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(every)
    return True


class ProcessTree:
    def __init__(
        self,
        command: Sequence[object],
        log: Path,
        cores: set[int],
        environment: Mapping[str, str] | None = None,
        cwd: Path = REPOSITORY,
    ) -> None:
        self.log = log
        self.launched = time.monotonic()
        with log.open("ab") as output:
            self._root = psutil.Popen(
                [str(part) for part in command],
                cwd=cwd,
                env={**os.environ, "NO_PROXY": "*", "no_proxy": "*", **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: os.sched_setaffinity(0, cores),
            )

    def members(self) -> list[psutil.Process]:
        try:
            return [self._root, *self._root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def workers(self, port: int) -> list[psutil.Process]:
        """The members that listen on `port`, less the masters that forked them."""
        parents = {}
        for member in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets = member.net_connections("tcp4")
                if any(s.status == psutil.CONN_LISTEN and s.laddr.port == port for s in sockets):
                    parents[member] = member.ppid()
        return [member for member in parents if member.pid not in parents.values()]

    def cpu_seconds(self) -> float:
        total = 0.0
        for member in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                used = member.cpu_times()
                total += used.user + used.system + used.children_user + used.children_system
        return total

    def memory_mib(self) -> float:
        """Proportional set size, which counts a page shared after a fork once."""
        total = 0
        for member in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += member.memory_full_info().pss
        return total / 2**20

    async def wait_ready(self, ready: Callable[[], Awaitable[bool]], seconds: float = 120) -> None:
        async def ready_or_dead() -> bool:
            return self._root.poll() is not None or await ready()

        if not await wait_until(ready_or_dead, seconds, 0.02) or self._root.poll() is not None:
            tail = self.log.read_text(errors="replace")[-2000:]
            raise BenchmarkFailed(f"{self.log.stem} did not come up. Its log ends:\n{tail}")

    def signal_all(self, number: signal.Signals) -> None:
        _signal_each(self.members(), number)

    async def stop(self, grace: float = 10) -> bool:
        """SIGTERM to the root, SIGKILL to what outlives `grace`. True if nothing did."""
        members = self.members()

        async def all_gone() -> bool:
            return not any(map(is_alive, members))

        try:
            _signal_each(members, signal.SIGCONT)
            _signal_each(members[:1], signal.SIGTERM)
            return await wait_until(all_gone, grace)
        finally:
            _signal_each([*members, *self.members()], signal.SIGKILL)
            self._root.wait()

    async def kill(self) -> None:
        self.signal_all(signal.SIGKILL)
        await self.stop()


def _signal_each(processes: Sequence[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
