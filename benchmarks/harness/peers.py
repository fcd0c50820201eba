"""Install the pinned peers, once, outside the repository."""

import subprocess
import sys
from pathlib import Path

from benchmarks.harness.bench import CACHE, progress
from benchmarks.harness.errors import BenchmarkFailed

PINS = ("litellm[proxy]==1.108.22", "vllm-router==0.1.17")


def install_peers() -> Path:
    venv = CACHE / "peers"
    stamp, wanted = venv / "installed.txt", "\n".join(PINS)
    if stamp.exists() and stamp.read_text() == wanted:
        return venv
    progress(f"Installing {' and '.join(PINS)} into {venv}")
    for command in (
        [sys.executable, "-m", "venv", "--clear", str(venv)],
        [str(venv / "bin/pip"), "install", "--quiet", *PINS],
    ):
        if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
            raise BenchmarkFailed(f"Could not install the peers: {' '.join(command)}")
    stamp.write_text(wanted)
    return venv
