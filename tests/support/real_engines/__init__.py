"""Real engines serving SmolLM2-135M on the CPU. The first start installs them in the cache."""

import contextlib
import fcntl
import os
from pathlib import Path

import requests

from tests.support.ports import HOST, free_port
from tests.support.processes import ProcessTree
from tests.support.services import find_program, unavailable

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llm-server-engines"
SCRIPTS = {"llamacpp": "start-llama.sh", "vllm": "start-vllm.sh"}
START_SECONDS = 900  # with an install


class RealEngine:
    model = "smollm2"
    context = 2048

    def __init__(self, flavour, folder):
        self.flavour = flavour
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        self._log_path = folder / f"{flavour}.log"
        self._tree = None

    def start(self):
        command = ["bash", Path(__file__).with_name(SCRIPTS[self.flavour]), self.port]
        CACHE.mkdir(parents=True, exist_ok=True)
        with (CACHE / f"{self.flavour}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # two test processes must not install at once
            self._tree = ProcessTree(command, self._log_path)
            self._tree.wait_ready(self._is_healthy, START_SECONDS)
        return self

    def kill(self):
        if self._tree:
            self._tree.kill()

    def entry(self, **keys):
        """This engine as an entry of the config's `cluster`."""
        known = {"backend_url": self.url, "mode": self.flavour}
        return {key: value for key, value in (known | keys).items() if value is not None}

    def _is_healthy(self):
        with contextlib.suppress(requests.RequestException):
            return requests.get(f"{self.url}/health", timeout=5).ok
        return False


def require_llama():
    if not (CACHE / "llama.cpp-9222" / ".installed").exists() and not find_program("micromamba"):
        unavailable("A real model needs llama.cpp, and micromamba is not there to install it.")
