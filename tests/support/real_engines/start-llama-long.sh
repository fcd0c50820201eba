#!/usr/bin/env bash
# Like start-llama.sh, with the model's whole context in each of its two slots.
here=$(dirname "${BASH_SOURCE[0]}")
exec bash "$here/start-llama.sh" "$@" --ctx-size 16384
