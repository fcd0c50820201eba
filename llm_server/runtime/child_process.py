"""A program that lives and dies with the server."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from llm_server.errors import SetupError

_PR_SET_PDEATHSIG = 1
_STOP_SECONDS = 3


def die_with_parent(by: signal.Signals) -> None:
    """After `kill -9` of the server, nothing is left in the next one's way. It needs Linux."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(by))


class ChildProcess:
    def __init__(
        self,
        command: list[str],
        folder: Path | None = None,
        environment: Mapping[str, str] | None = None,
        show_stdout: bool = True,
    ) -> None:
        self._show_stdout = show_stdout
        self._command = command
        self._folder = folder
        self._environment = {**os.environ, **(environment or {})}
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        try:
            self._process = subprocess.Popen(
                self._command,
                cwd=self._folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr if self._show_stdout else subprocess.DEVNULL,
                # Out of Ctrl-C's reach: it must outlast the workers that still need it.
                start_new_session=True,
                preexec_fn=lambda: die_with_parent(signal.SIGTERM),
            )
        except OSError as error:
            raise SetupError(f"Cannot run {self._command[0]}: {error.strerror}.") from None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def stop(self) -> None:
        if process := self._process:
            if self.is_running:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # an engine has children of its own
            process.wait()
            self._process = None
