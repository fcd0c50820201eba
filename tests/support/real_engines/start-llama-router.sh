#!/usr/bin/env bash
# llama-server in router mode, on 127.0.0.1. It holds one of two copies of SmolLM2 at a time:
# "alpha" with 512 tokens of context and "beta" with 1024.
# Usage: start-llama-router.sh [PORT] [more llama-server flags, e.g. --models-max 2]
# Ready when GET /health gives 200; no model is loaded then.
set -euo pipefail
port=${1:-8080}
shift $(($# > 0))
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
install_llama

router=$base/llama-router
mkdir -p "$router/models" "$router/downloads"
ln -sf "$gguf" "$router/models/alpha.gguf"
ln -sf "$gguf" "$router/models/beta.gguf"
printf '[alpha]\nctx-size = 512\n\n[beta]\nctx-size = 1024\n' >"$router/presets.ini"

export LLAMA_CACHE=$router/downloads # or it would also list the user's own downloads
exec llama-server --models-dir "$router/models" --models-preset "$router/presets.ini" \
    --models-max 1 --host 127.0.0.1 --port "$port" --threads 1 --offline "$@"
