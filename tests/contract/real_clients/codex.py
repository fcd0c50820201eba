"""The real Codex CLI. The first run installs it in the user's cache."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from tests.contract.real_clients.agents import install
from tests.contract.real_clients.tavern import CACHE
from tests.support.processes import ROOT

VERSION = "0.177.3"
FOLDER = CACHE / f"codex-{VERSION}"
# These follow the provider's table. Retries would hide a fault, and the rest would call OpenAI.
QUIET = """
request_max_retries = 0
stream_max_retries = 0

[analytics]
enabled = false

[feedback]
enabled = false

[features]
plugins = false
apps = false
"""


def run_codex(server, task, folder, *, key, model="test-model"):
    """One task in `folder`, with the config that docs/clients.md gives."""
    programs = install("codex", "@openai/codex", VERSION)
    with tempfile.TemporaryDirectory(dir=FOLDER) as home:  # Codex refuses a home in /tmp
        (Path(home) / ".codex").mkdir()
        (Path(home) / ".codex" / "config.toml").write_text(_config(server, model))
        command = [programs / "codex", "exec", "--skip-git-repo-check"]
        return subprocess.run(
            [*command, "--sandbox", "workspace-write", "--", task],
            cwd=folder,
            env={"HOME": home, "PATH": os.environ["PATH"], "LLM_SERVER_KEY": key},
            stdin=subprocess.DEVNULL,  # or it waits for more of the task
            capture_output=True,
            text=True,
            timeout=120,
        )


def _config(server, model):
    documented = re.search(r"```toml\n(.*?)```", (ROOT / "docs/clients.md").read_text(), re.S)[1]
    own = documented.replace("http://127.0.0.1:5000", server.url).replace("MODEL", model)
    return f"check_for_update_on_startup = false\n{own}{QUIET}"
