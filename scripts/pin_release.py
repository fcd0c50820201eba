"""Pins a release: `python scripts/pin_release.py CHECKOUT` writes tests/contract/release/COMMIT/.

It runs each script in scripts/pinning/ on the checkout's code, and needs the development
requirements and MariaDB. First teach those scripts whatever new thing the release stores.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONTRACT = ROOT / "tests/contract"


def git(checkout: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", "-C", checkout, *arguments], text=True).strip()


def pin(checkout: Path) -> None:
    if git(checkout, "status", "--porcelain", "--", "llm_server"):
        sys.exit(f"{checkout} has changes that are not committed.")
    release = CONTRACT / "release" / git(checkout, "rev-parse", "HEAD")[:7]
    if release.exists():
        sys.exit(f"{release} exists, and a pin never changes.")
    # `llm_server` and `tests.support` are the checkout's; only the package `release` is ours.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLM_SERVER_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(checkout), str(CONTRACT)])
    environment["PYTHONDONTWRITEBYTECODE"] = "1"
    for script in sorted((ROOT / "scripts/pinning").glob("*.py")):
        (folder := release / script.stem).mkdir(parents=True)
        subprocess.run([sys.executable, script, folder], cwd=checkout, env=environment, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    pin(parser.parse_args().checkout.resolve())
