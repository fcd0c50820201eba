"""Pins a release: `python scripts/pin_release.py CHECKOUT` writes tests/contract/release/COMMIT/.

It needs the development requirements and MariaDB. It does not write `program.py`. If the release's
docs describe a new way to extend it, add one that passes test_program.py in that way.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONTRACT = ROOT / "tests/contract"
PARTS = sorted(path.stem for path in (ROOT / "scripts/pinning").glob("*.py"))


def git(checkout: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", "-C", checkout, *arguments], text=True).strip()


def pin(checkout: Path, parts: list[str]) -> None:
    if git(checkout, "status", "--porcelain", "--", "llm_server"):
        sys.exit(f"{checkout} has changes that are not committed.")
    release = CONTRACT / "release" / git(checkout, "rev-parse", "HEAD")[:7]
    if pinned := [part for part in parts if (release / part).exists()]:
        sys.exit(f"{release} already has {', '.join(pinned)}, and a pin never changes.")
    # `llm_server` and `tests.support` are the checkout's; only the package `release` is ours.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLM_SERVER_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(checkout), str(CONTRACT)])
    environment["PYTHONDONTWRITEBYTECODE"] = "1"
    for part in parts:
        (release / part).mkdir(parents=True)
        command = [sys.executable, ROOT / f"scripts/pinning/{part}.py", release / part]
        subprocess.run(command, cwd=checkout, env=environment, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--only", choices=PARTS, action="append")
    given = parser.parse_args()
    pin(given.checkout.resolve(), given.only or PARTS)
