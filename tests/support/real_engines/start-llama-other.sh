#!/usr/bin/env bash
# Like start-llama.sh, and under the same name, but with the larger SmolLM2-360M-Instruct.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
other=$base/smollm2-360m-instruct-f16.gguf
convert to_gguf.py HuggingFaceTB/SmolLM2-360M-Instruct "$other"
exec bash "$here/start-llama.sh" "$@" --model "$other"
