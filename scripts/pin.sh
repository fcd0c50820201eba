#!/usr/bin/env bash
# Writes both requirements files from pyproject.toml. Needs uv. Add --upgrade to move the pins.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
compile=(uv pip compile --quiet --universal --python-version 3.11 --no-annotate
    --custom-compile-command scripts/pin.sh "$@" pyproject.toml)
"${compile[@]}" --output-file requirements.txt
"${compile[@]}" --output-file requirements-dev.txt --extra dev --constraint requirements.txt
