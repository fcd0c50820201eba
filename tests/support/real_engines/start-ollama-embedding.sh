#!/usr/bin/env bash
# Serve the embedding model all-MiniLM-L6-v2 as "minilm:latest" with Ollama, on 127.0.0.1.
# Usage: start-ollama-embedding.sh [PORT]
# Ready when GET /v1/models/minilm gives 200.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
make_embedder
use_ollama ollama-embedding-home "${1:-11434}"

if [ ! -e "$OLLAMA_MODELS/manifests/registry.ollama.ai/library/minilm/latest" ]; then
    (
        wait_for_ollama
        printf 'FROM %s\nPARAMETER num_thread 1\n' "$embedder" >"$HOME/Modelfile"
        ollama create minilm --file "$HOME/Modelfile"
    ) &
fi
exec ollama serve
