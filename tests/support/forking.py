"""Runs `python -m llm_server` without paying a second of imports each time.

A template process imports what the command would before it does anything, and forks for each run.
It imports nothing that needs gevent's patches to come first, so those come in their true order.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

COMMAND = [sys.executable, "-m", "llm_server"]
_ROOT = Path(__file__).resolve().parents[2]
_ENVIRONMENT = os.environ | {"PYTHONUNBUFFERED": "1"}  # before any test has patched it
_LONGEST_REQUEST = 1 << 18
_PRELOADED = (
    "alembic.command",
    "sqlalchemy.dialects.sqlite",
    "llm_server.cli",
    "llm_server.commands.serving",
    "llm_server.commands.tokens",
    "llm_server.runtime.worker",
    "jinja2",  # not Flask itself, whose log handler would outlive gevent at a lender's exit
    "werkzeug",
    "wsproto",
)

_starting = threading.Lock()
_templates = []


class Fork:
    """The part of `Popen` that tests use. It has a session of its own, and its output in files."""

    def __init__(self, command, env, stdout, stderr):
        self.args = [str(part) for part in command]
        assert self.args[: len(COMMAND)] == COMMAND
        self.returncode = None
        request = json.dumps([self.args[len(COMMAND) :], env]).encode()
        self._news, theirs = _socket_pair()
        with theirs:
            files = [theirs.fileno(), stdout.fileno(), stderr.fileno()]
            socket.send_fds(_template(), [request], files)
        self.pid = int(self._news.recv(32))

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            news = select.poll()
            news.register(self._news, select.POLLIN)
            if not news.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._news:
                self.returncode = int(self._news.recv(32))
        return self.returncode

    def send_signal(self, signal_number):
        if self.poll() is None:
            os.kill(self.pid, signal_number)


def run(command, env, timeout):
    """As `subprocess.run`, with the output captured as text."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        fork = Fork(command, env, stdout, stderr)
        try:
            fork.wait(timeout)
        finally:
            fork.send_signal(signal.SIGKILL)
            fork.wait()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(fork.args, fork.returncode, stdout.read(), stderr.read())


def _socket_pair():
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _template():
    """The socket to this process's template, which ends when the socket closes."""
    with _starting:
        if not _templates:
            ours, theirs = _socket_pair()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-m", __name__],
                    stdin=theirs,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=_ENVIRONMENT,
                    cwd=_ROOT,
                    start_new_session=True,
                )
            _templates.append((ours, process))
        return _templates[0][0]


def _be_the_template():
    """Returns only in a fork, which is then ready to run the command."""
    gc.disable()
    with contextlib.suppress(Exception):  # each fork will fail the same way, where a test sees it
        for name in _PRELOADED:
            importlib.import_module(name)
    gc.freeze()  # or each fork's collector would copy every page
    gc.enable()
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, files, *_ = socket.recv_fds(requests, _LONGEST_REQUEST, 3)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for file in files:
                os.close(file)
    with socket.socket(fileno=files[0]) as news:
        if pid := os.fork():
            _report_the_end(pid, news)
        os.setsid()
        news.send(b"%d" % os.getpid())
    for number, file in enumerate([os.open(os.devnull, os.O_RDONLY), *files[1:]]):
        os.dup2(file, number)
        os.close(file)
    sys.argv[1:], environment = json.loads(request)
    os.environ.clear()
    os.environ.update(environment)


def _report_the_end(pid, news):
    """The pid stays taken until the test has heard, so that it never signals a stranger."""
    try:
        end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        news.send(b"%d" % (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))
        news.recv(1)
        os.waitpid(pid, 0)
    finally:
        os._exit(0)


if __name__ == "__main__":
    _be_the_template()
    runpy.run_module("llm_server", run_name="__main__", alter_sys=True)
