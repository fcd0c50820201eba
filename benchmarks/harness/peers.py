"""Install the pinned peers, once, outside the repository."""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from benchmarks.harness.bench import CACHE, progress
from benchmarks.harness.errors import BenchmarkFailed

PINS = {
    "litellm": "litellm[proxy]==1.108.22",
    "vllm-router": "vllm-router==0.1.17",
    "smg": "smg==1.13.0",
}


def install_peers(gateways: Iterable[str]) -> Path:
    """Only those among `gateways`, as LiteLLM takes minutes. Returns their virtual environment."""
    venv = CACHE / "peers"
    stamp = venv / "installed.txt"
    installed = set(stamp.read_text().split()) if stamp.exists() else set()
    wanted = {PINS[name] for name in gateways if name in PINS}
    if wanted <= installed:
        return venv
    commands = []
    if not installed or not installed <= set(PINS.values()):
        installed = set()
        commands.append([sys.executable, "-m", "venv", "--clear", str(venv)])
    pins = sorted(installed | wanted)
    commands.append([str(venv / "bin/pip"), "install", "--quiet", *pins])
    progress(f"Installing {' and '.join(sorted(wanted - installed))} into {venv}")
    for command in commands:
        if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
            raise BenchmarkFailed(f"Could not install the peers: {' '.join(command)}")
    stamp.write_text("\n".join(pins))
    return venv
