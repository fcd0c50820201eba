# Sourced by the start scripts. Makes $gguf, SmolLM2-135M-Instruct, in the cache folder $base.
# shellcheck shell=bash
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
base=${XDG_CACHE_HOME:-$HOME/.cache}/llm-server-engines
gguf=$base/smollm2-135m-instruct-f16.gguf
export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
mkdir -p "$base"

# convert SCRIPT MODEL FILE: downloads a model and makes a GGUF file of it, once.
convert() {
    [ ! -e "$3" ] || return 0
    if [ ! -e "$base/gguf-tools/bin/gguf-dump" ]; then
        python3 -m venv --clear "$base/gguf-tools"
        "$base/gguf-tools/bin/pip" install --quiet gguf safetensors numpy huggingface_hub
    fi
    "$base/gguf-tools/bin/python" "$here/$1" "$2" "$3.part"
    mv "$3.part" "$3"
}
convert to_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct "$gguf"

# from_conda FOLDER PACKAGE: puts a conda-forge package in $base/FOLDER, and its programs on PATH.
from_conda() {
    if [ ! -e "$base/$1/.installed" ]; then
        micromamba create --quiet -y -p "$base/$1" -c conda-forge "$2"
        touch "$base/$1/.installed"
    fi
    export PATH=$base/$1/bin:$PATH
}

install_llama() {
    from_conda llama.cpp-9222 'llama.cpp=9222=cpu*'
}

make_embedder() {
    embedder=$base/all-minilm-l6-v2.gguf
    convert bert_to_gguf.py sentence-transformers/all-MiniLM-L6-v2 "$embedder"
}

# use_ollama FOLDER PORT: its key and its models are in $base/FOLDER, apart from the user's own.
use_ollama() {
    from_conda ollama-0.24.0 'ollama=0.24.0=cpu*'
    export HOME=$base/$1
    export OLLAMA_MODELS=$HOME/models OLLAMA_HOST=127.0.0.1:$2 OLLAMA_NO_CLOUD=1
    mkdir -p "$HOME"
}

wait_for_ollama() {
    until ollama list >/dev/null 2>&1; do
        kill -0 $$ # give up if the server has ended
        sleep 0.2
    done
}
