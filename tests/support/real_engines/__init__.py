"""Real engines serving small models on the CPU. The first start installs them in the cache."""

import contextlib
import fcntl
import os
from dataclasses import dataclass
from pathlib import Path

import requests

from tests.support.ports import HOST, free_port
from tests.support.processes import ProcessTree
from tests.support.services import find_program, unavailable

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llm-server-engines"
START_SECONDS = 900  # with an install


@dataclass(frozen=True)
class Setup:
    flavour: str
    script: str
    contexts: dict  # by model
    ready_path: str = "/health"


SETUPS = {
    "llamacpp": Setup("llamacpp", "start-llama.sh", {"smollm2": 2048}),
    "llamacpp-default": Setup("llamacpp", "start-llama-default.sh", {"smollm2": 512}),
    "llamacpp-router": Setup("llamacpp", "start-llama-router.sh", {"alpha": 512, "beta": 1024}),
    # Its script makes beta last.
    "ollama": Setup(
        "ollama", "start-ollama.sh", {"alpha:135m": 512, "beta:latest": 4096}, "/v1/models/beta"
    ),
    "llamacpp-embedding": Setup("llamacpp", "start-llama-embedding.sh", {"minilm": 512}),
    "llamacpp-rerank": Setup("llamacpp", "start-llama-rerank.sh", {"marco": 512}),
    "ollama-embedding": Setup(
        "ollama", "start-ollama-embedding.sh", {"minilm:latest": 512}, "/v1/models/minilm"
    ),
    "llamacpp-thinking": Setup("llamacpp", "start-llama-thinking.sh", {"smollm2": 2048}),
    "ollama-thinking": Setup(
        "ollama", "start-ollama-thinking.sh", {"smollm2:latest": 4096}, "/v1/models/smollm2"
    ),
    "vllm-thinking": Setup("vllm", "start-vllm-thinking.sh", {"smollm2": 8192}),
    "llamacpp-long": Setup("llamacpp", "start-llama-long.sh", {"smollm2": 8192}),
    "llamacpp-quantised": Setup("llamacpp", "start-llama-quantised.sh", {"smollm2": 2048}),
    "llamacpp-other": Setup("llamacpp", "start-llama-other.sh", {"smollm2": 2048}),
    "vllm-small": Setup("vllm", "start-vllm-small.sh", {"smollm2": 8192}),
    "vllm": Setup("vllm", "start-vllm.sh", {"smollm2": 2048}),
}


class RealEngine:
    """`contexts` has every model; `model` and `context` are the first one's."""

    def __init__(self, setup, folder):
        self._setup = SETUPS[setup]
        self.flavour = self._setup.flavour
        self.contexts = self._setup.contexts
        self.model, self.context = next(iter(self.contexts.items()))
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        self._log_path = folder / f"{setup}.log"
        self._tree = None

    def start(self):
        command = ["bash", Path(__file__).with_name(self._setup.script), self.port]
        CACHE.mkdir(parents=True, exist_ok=True)
        shares_with = "vllm" if self.flavour == "vllm" else "llamacpp"  # one GGUF for the rest
        with (CACHE / f"{shares_with}.lock").open("w") as lock:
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
            return requests.get(self.url + self._setup.ready_path, timeout=5).ok
        return False


def require_llama():
    _require("llama.cpp", "9222")


def require_ollama():
    _require("ollama", "0.24.0")


def _require(name, version):
    if not (CACHE / f"{name}-{version}" / ".installed").exists() and not find_program("micromamba"):
        unavailable(f"A real model needs {name}, and micromamba is not there to install it.")
