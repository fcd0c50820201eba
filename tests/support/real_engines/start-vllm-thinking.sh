#!/usr/bin/env bash
# Like start-vllm.sh, with a chat template that makes the model reason and offers it tools.
here=$(dirname "${BASH_SOURCE[0]}")
exec bash "$here/start-vllm.sh" "$@" --chat-template "$here/think.jinja" --max-model-len auto \
    --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser hermes \
    --enable-prompt-tokens-details
