#!/usr/bin/env bash
# Like start-llama.sh, but with the model quantised to Q4_K_M.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
install_llama
quantised=$base/smollm2-135m-instruct-q4_k_m.gguf
if [ ! -e "$quantised" ]; then
    llama-quantize "$gguf" "$quantised.part" Q4_K_M
    mv "$quantised.part" "$quantised"
fi
exec bash "$here/start-llama.sh" "$@" --model "$quantised"
