#!/usr/bin/env bash
# Serve SmolLM2-135M-Instruct with Ollama as "smollm2", with a template that makes it reason.
# Usage: start-ollama-thinking.sh [PORT]
# Ready when GET /v1/models/smollm2 gives 200. The first run needs micromamba on PATH.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
use_ollama ollama-thinking-home "${1:-11434}"

(
    wait_for_ollama
    { echo "FROM $gguf"; cat "$here/think.Modelfile.in"; } >"$HOME/Modelfile"
    ollama create smollm2 --file "$HOME/Modelfile"
) &
exec ollama serve
