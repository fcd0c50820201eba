"""Start our server, or a peer, in front of an engine."""

import argparse
import contextlib
import secrets
import sqlite3
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from benchmarks.harness.bench import Bench
from benchmarks.harness.client import Client, Reply
from benchmarks.harness.engine import Engine
from benchmarks.harness.jobs import Job
from benchmarks.harness.processes import REPOSITORY, ProcessTree, free_port
from benchmarks.standin.script import MODEL

OURS = "llm-server"
BASELINE = "baseline"  # another checkout of ours
AMPLE_SLOTS = 2000

_NGINX_CONFIG = """
daemon off; worker_processes 1; pid nginx.pid; error_log stderr;
events { worker_connections 8192; }
http {
  access_log off; client_body_buffer_size 8m; client_max_body_size 8m;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
  uwsgi_temp_path tmp; scgi_temp_path tmp;
  upstream engine { UPSTREAMS keepalive 128; }
  server {
    listen 127.0.0.1:LISTEN_PORT;
    location / {
      proxy_pass http://engine; proxy_http_version 1.1;
      proxy_set_header Connection ""; proxy_buffering off;
    }
  }
}
"""
# Without these, LiteLLM fetches each from the internet while it starts.
_LITELLM_LOCAL_FILES = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)


@dataclass(frozen=True)
class Gateway:
    port: int
    folder: Path
    tree: ProcessTree
    client: Client

    async def first_answer(self, job: Job | None = None) -> float:
        """Waits for a right reply; returns the seconds since launch."""

        async def answers() -> bool:
            return (await self.client.attempt(Reply(job or Job()))).is_right

        await self.tree.wait_ready(answers)
        return time.monotonic() - self.tree.launched

    async def add_keys(self, users: Sequence[int]) -> None:
        """Gives these users keys of our server, with the priority of callers who have none."""
        self.client.keys = keys = {user: secrets.token_hex(16) for user in users}
        with (
            contextlib.closing(sqlite3.connect(self.folder / "llm-server.db")) as database,
            database,
        ):
            insert = "INSERT INTO token_auth (token, simultaneous) VALUES (?, 32)"
            database.executemany(insert, [(key,) for key in keys.values()])
        url = f"{self.client.url}/api/usage?key={keys[users[-1]]}"

        async def is_known() -> bool:
            async with self.client.http.get(url) as response:
                return response.ok

        await self.tree.wait_ready(is_known)

    async def queue_stats(self) -> dict[str, Any]:
        async with self.client.http.get(f"{self.client.url}/api/stats") as response:
            response.raise_for_status()
            return dict((await response.json())["queue"])


def checkout_folder(text: str) -> Path:
    """For argparse. From any other folder, Python would quietly run the installed package."""
    folder = Path(text).resolve()
    if not (folder / "llm_server/__main__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a checkout of {OURS}")
    return folder


def backend(url: str, slots: int = AMPLE_SLOTS) -> dict[str, Any]:
    return {"backend_url": url, "concurrent_gens": slots}


def launch_ours(
    bench: Bench,
    cluster: list[dict[str, Any]],
    *,
    cores: set[int] | None = None,
    folder: Path | None = None,
    port: int | None = None,
    checkout: Path = REPOSITORY,
    **settings: object,
) -> Gateway:
    """As shipped, apart from `settings`. The gateway's folder is its `data_dir`."""
    folder, port = folder or bench.new_folder(OURS), port or free_port()
    config = {"port": port, "workers": 1, "data_dir": str(folder), "cluster": cluster, **settings}
    (folder / "config.yml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "llm_server", "serve", "--config", folder / "config.yml"]
    tree = bench.launch(command, folder / f"{OURS}.log", cores or bench.gateway_core, cwd=checkout)
    return Gateway(port, folder, tree, Client(bench.http, port))


def launch_lender(
    bench: Bench, gateway: Gateway, engine: Engine, key: str, serve_as: str
) -> ProcessTree:
    command = [sys.executable, "-m", "llm_server", "lend", "--server", gateway.client.url]
    command += ["--backend", engine.url, "--serve-as", serve_as]
    log = gateway.folder / "lend.log"
    return bench.launch(command, log, bench.all_cores, {"LLM_SERVER_KEY": key})


def launch_nginx(bench: Bench, urls: Sequence[str], balancing: str | None = None) -> Gateway:
    """`balancing` is a directive such as `least_conn`."""
    folder, port = bench.new_folder("nginx"), free_port()
    upstreams = [f"{balancing};"] if balancing else []
    upstreams += [f"server {url.removeprefix('http://')};" for url in urls]
    config = _NGINX_CONFIG.replace("UPSTREAMS", " ".join(upstreams))
    (folder / "nginx.conf").write_text(config.replace("LISTEN_PORT", str(port)))
    command = ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    tree = bench.launch(command, folder / "nginx.log", bench.gateway_core)
    return Gateway(port, folder, tree, Client(bench.http, port))


def launch_router(bench: Bench, urls: Sequence[str], venv: Path, name: str) -> Gateway:
    """vllm-router and SMG have one origin, and take the same flags."""
    folder, port = bench.new_folder(name), free_port()
    command = [
        *((venv / "bin/smg", "launch") if name == "smg" else (venv / "bin" / name,)),
        *("--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
        *("--policy", "cache_aware", "--log-level", "error", "--worker-urls", *urls),
    ]
    tree = bench.launch(command, folder / f"{name}.log", bench.gateway_core)
    return Gateway(port, folder, tree, Client(bench.http, port))


def launch_litellm(bench: Bench, engine: Engine, venv: Path) -> Gateway:
    folder, port = bench.new_folder("litellm"), free_port()
    route = {"model": f"hosted_vllm/{MODEL}", "api_base": f"{engine.url}/v1", "api_key": "none"}
    config = {"model_list": [{"model_name": MODEL, "litellm_params": route}]}
    (folder / "litellm.yaml").write_text(yaml.safe_dump(config))
    key = f"sk-{secrets.token_hex(32)}"
    environment = {
        **{f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_LOCAL_FILES},
        "LITELLM_MASTER_KEY": key,
        "LITELLM_LOG": "ERROR",
        "LITELLM_MODE": "PRODUCTION",
        "AIOHTTP_CONNECTOR_LIMIT": str(AMPLE_SLOTS),
        "AIOHTTP_CONNECTOR_LIMIT_PER_HOST": str(AMPLE_SLOTS),
        "HF_HUB_OFFLINE": "1",
    }
    command = [
        venv / "bin/litellm",
        *("--config", folder / "litellm.yaml"),
        *("--host", "127.0.0.1", "--port", port, "--num_workers", 1),
    ]
    tree = bench.launch(command, folder / "litellm.log", bench.gateway_core, environment)
    return Gateway(port, folder, tree, Client(bench.http, port, key))
