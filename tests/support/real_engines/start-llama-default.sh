#!/usr/bin/env bash
# As start-llama.sh, but with llama-server's default slots: four, sharing one pool of 512 tokens.
# Usage: start-llama-default.sh [PORT] [more llama-server flags]
set -euo pipefail
port=${1:-8080}
shift $(($# > 0))
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
install_llama

exec llama-server --model "$gguf" --alias smollm2 --host 127.0.0.1 --port "$port" \
    -c 512 --threads 1 "$@"
