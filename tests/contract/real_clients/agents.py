"""Real coding agents, set up with what the Connect card shows and cut off from the network.

The first run installs each in the user's cache.
"""

import fcntl
import html
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.contract.real_clients.tavern import CACHE
from tests.support.services import require

# Some call home unless they are told not to.
CLAUDE_OFFLINE = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY")
CLAUDE_OFFLINE += ("DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER")
OPENCODE_OFFLINE = [
    f"OPENCODE_DISABLE_{name}"
    for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
]


def config_on_card(server, client):
    pattern = rf'(?s)<h3>{client}</h3>.*?<code class="config">(.*?)</code>'
    return html.unescape(re.sub(r"</?span.*?>", "", re.search(pattern, server.get("/").text)[1]))


def run_claude_code(server, task, folder, key):
    programs = install("claude-code", "@anthropic-ai/claude-code", "2.1.358")
    command = f'{config_on_card(server, "Claude Code")} -p "$0"'
    return _run(server, ["sh", "-c", command, task], programs, folder, key, CLAUDE_OFFLINE, {})


def run_opencode(server, task, folder, key):
    programs = install("opencode", "opencode-ai", "1.19.5")
    files = {".config/opencode/opencode.json": config_on_card(server, "opencode")}
    return _run(server, ["opencode", "run", task], programs, folder, key, OPENCODE_OFFLINE, files)


def _run(server, command, programs, folder, key, switches, files):
    with tempfile.TemporaryDirectory() as home:
        for name, text in files.items():
            (Path(home) / name).parent.mkdir(parents=True)
            (Path(home) / name).write_text(text)
        environment = {"HOME": home, "PATH": f"{programs}:{os.environ['PATH']}", "PWD": str(folder)}
        return subprocess.run(
            [sys.executable, Path(__file__).with_name("isolated.py"), str(server.port), *command],
            cwd=folder,
            env=environment | {"LLM_SERVER_KEY": key} | dict.fromkeys(switches, "1"),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )


def install(name, package, version):
    """Returns the folder of its programs."""
    folder = CACHE / f"{name}-{version}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".installed").exists():
            flags = ["--no-audit", "--no-fund", "--prefix", folder]
            subprocess.run([require("npm"), "install", *flags, f"{package}@{version}"], check=True)
            (folder / ".installed").touch()
    return folder / "node_modules" / ".bin"
