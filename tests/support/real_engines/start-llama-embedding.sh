#!/usr/bin/env bash
# Serve the embedding model all-MiniLM-L6-v2 as "minilm" with llama-server, on 127.0.0.1.
# Usage: start-llama-embedding.sh [PORT] [more llama-server flags]
set -euo pipefail
port=${1:-8080}
shift $(($# > 0))
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
install_llama
make_embedder

exec llama-server --model "$embedder" --alias minilm --embeddings \
    --host 127.0.0.1 --port "$port" --threads 1 "$@"
