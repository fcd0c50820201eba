#!/usr/bin/env bash
# Installs what is missing, then lints, type-checks and tests. Options go to pytest.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$root/scripts/venv.sh"

install requirements-dev.txt
cd "$root"
export PATH=$venv/bin:$PATH:/usr/sbin
unset PYTHONDONTWRITEBYTECODE # the tests start hundreds of servers

python -m ruff check
python -m ruff format --check --quiet
python -m mypy
lint-imports --no-logo
# The tests mostly wait, so more of them run at once than there are cores.
python -m pytest --quiet -n 5 --dist loadgroup "$@"
