#!/usr/bin/env bash
# Serve the reranker ms-marco-MiniLM-L6-v2 as "marco" with llama-server, on 127.0.0.1.
# Usage: start-llama-rerank.sh [PORT] [more llama-server flags]
set -euo pipefail
port=${1:-8080}
shift $(($# > 0))
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
install_llama
reranker=$base/ms-marco-minilm-l6-v2.gguf
convert bert_to_gguf.py cross-encoder/ms-marco-MiniLM-L6-v2 "$reranker"

exec llama-server --model "$reranker" --alias marco --reranking \
    --host 127.0.0.1 --port "$port" --threads 1 "$@"
