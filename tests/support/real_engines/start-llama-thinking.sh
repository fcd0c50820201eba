#!/usr/bin/env bash
# Like start-llama.sh, with a chat template that makes the model reason and offers it tools.
here=$(dirname "${BASH_SOURCE[0]}")
exec bash "$here/start-llama.sh" "$@" --jinja --chat-template-file "$here/think.jinja"
