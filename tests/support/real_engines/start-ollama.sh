#!/usr/bin/env bash
# Serve SmolLM2-135M-Instruct with Ollama on the CPU, on 127.0.0.1, under two names:
# "alpha:135m", whose Modelfile sets 512 tokens of context, and "beta:latest", which sets none.
# Both are one file, so the different contexts make Ollama swap them on default settings.
# Usage: start-ollama.sh [PORT]
# Ready when GET /v1/models/beta gives 200. The first run needs micromamba on PATH.
set -euo pipefail
port=${1:-11434}
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
use_ollama ollama-home "$port"

create() {
    { echo "FROM $gguf"; cat "$here/Modelfile.in"; echo "${2:-}"; } >"$HOME/Modelfile"
    ollama create "$1" --file "$HOME/Modelfile"
}

if [ ! -e "$OLLAMA_MODELS/manifests/registry.ollama.ai/library/beta/latest" ]; then
    (
        wait_for_ollama
        create alpha:135m 'PARAMETER num_ctx 512'
        sleep 1 # the list is newest first, by whole seconds
        create beta
    ) &
fi
exec ollama serve
