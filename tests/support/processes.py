"""A program that a test started, with everything that it started in turn."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import psutil

from tests.support.forking import Fork
from tests.support.waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]


def is_alive(process):
    """Whether a pid or psutil process still runs. A zombie does not."""
    try:
        if isinstance(process, int):
            process = psutil.Process(process)
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def open_files(pid):
    """Where its descriptors lead: paths, and names such as `socket:[123]`."""
    found = set()
    with contextlib.suppress(OSError):  # it has ended
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                found.add(os.readlink(descriptor))
    return found


class ProcessTree:
    """Runs a command in its own session, with its output appended to a file."""

    def __init__(self, command, log_path, env=None, cwd=ROOT, *, fork=False):
        self.log_path = Path(log_path)
        self.name = " ".join(map(str, command))
        with self.log_path.open("ab") as log:
            if fork:
                self._popen = Fork(command, env, log, log)
            else:
                self._popen = subprocess.Popen(
                    [str(part) for part in command],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    env=env,
                    cwd=cwd,
                    start_new_session=True,
                )
        self.pid = self._popen.pid
        self._known = {psutil.Process(self.pid)}

    @property
    def returncode(self):
        return self._popen.poll()

    def log(self):
        return self.log_path.read_text(errors="replace")

    def members(self):
        """The living processes of the tree. Each is remembered, in case it is orphaned later."""
        self._known = {process for process in self._known if is_alive(process)}
        if self._known:  # else our session id may be someone else's by now
            for pid in psutil.pids():
                with contextlib.suppress(OSError, psutil.Error):
                    if os.getsid(pid) == self.pid:
                        self._known.add(psutil.Process(pid))
        # Each search reads every process on the machine, so it starts only from the tops.
        pids = {process.pid for process in self._known}
        for process in list(self._known):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.ppid() not in pids:
                    self._known.update(process.children(recursive=True))
        return [process for process in self._known if is_alive(process)]

    def wait_ready(self, is_ready, timeout):
        def check():
            code = self.returncode
            assert code is None, f"{self.name} exited with {code}:\n{self.log()}"
            return is_ready()

        wait_until(check, timeout, lambda: f"{self.name} to be ready:\n{self.log()}")
        self.members()

    def send(self, signal_number):
        """Signal the first process only."""
        self.members()
        self._popen.send_signal(signal_number)

    def wait(self, timeout):
        return self._popen.wait(timeout)

    def kill(self):
        """SIGKILL to all. They are stopped first, so that none reacts to another's death."""
        while members := self.members():
            for signal_number in (signal.SIGSTOP, signal.SIGKILL):
                for process in members:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.send_signal(signal_number)
            wait_until(lambda: not any(map(is_alive, members)), interval=0.005)
        self._popen.wait()
