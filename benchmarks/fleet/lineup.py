"""The gateways that take part, and how each is set up before a scene's GPUs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.fleet.paged_gpu import PagedGpu
from benchmarks.fleet.scenes import GPUS, Scene
from benchmarks.harness import gateways
from benchmarks.harness.bench import Bench
from benchmarks.harness.gateways import BASELINE, OURS, Gateway
from benchmarks.harness.processes import REPOSITORY

_TRUE_SLOTS = "-slots"
_NGINX = {"nginx-least-conn": "least_conn", "nginx-hash": "hash $http_x_forwarded_for"}
OUR_SETUPS = (OURS, OURS + _TRUE_SLOTS)
PEERS = (*_NGINX, "vllm-router", "smg")


def baselines(names: list[str]) -> list[str]:
    """One for each setup of ours among `names`, or for both if there is none."""
    setups = [name for name in names if name in OUR_SETUPS] or OUR_SETUPS
    return [name.replace(OURS, BASELINE) for name in setups]


@dataclass(frozen=True)
class Lineup:
    peers_venv: Path
    baseline: Path

    def launch(self, bench: Bench, name: str, scene: Scene, urls: list[str]) -> Gateway:
        if name in _NGINX:
            return gateways.launch_nginx(bench, urls, _NGINX[name])
        if name in PEERS:
            return gateways.launch_router(bench, urls, self.peers_venv, name)
        cluster: list[dict[str, Any]] = [{"backend_url": url} for url in urls]
        if name.endswith(_TRUE_SLOTS):
            for backend, kind in zip(cluster, scene.gpus, strict=True):
                backend["concurrent_gens"] = GPUS[kind].get("seqs", PagedGpu.seqs)
        checkout = REPOSITORY if name in OUR_SETUPS else self.baseline
        return gateways.launch_ours(bench, cluster, checkout=checkout)
