#!/usr/bin/env bash
# Like start-vllm.sh, with the model's whole context, and KV memory for only 12,288 tokens.
here=$(dirname "${BASH_SOURCE[0]}")
exec bash "$here/start-vllm.sh" "$@" --max-model-len 8192 --block-size 128 --num-gpu-blocks-override 96
