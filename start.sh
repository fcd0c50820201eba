#!/usr/bin/env bash
# Installs what is missing, then runs `llm-server serve` with these options.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$root/scripts/venv.sh"

install requirements.txt
exec "$venv/bin/python" "$root/server.py" "$@"
