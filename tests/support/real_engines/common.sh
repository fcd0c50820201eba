# Sourced by the start scripts. Makes $gguf, SmolLM2-135M-Instruct, in the cache folder $base.
# shellcheck shell=bash
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
base=${XDG_CACHE_HOME:-$HOME/.cache}/llm-server-engines
gguf=$base/smollm2-135m-instruct-f16.gguf
export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
mkdir -p "$base"

if [ ! -e "$gguf" ]; then
    python3 -m venv --clear "$base/gguf-tools"
    "$base/gguf-tools/bin/pip" install --quiet gguf safetensors numpy huggingface_hub
    "$base/gguf-tools/bin/python" "$here/to_gguf.py" \
        HuggingFaceTB/SmolLM2-135M-Instruct "$gguf.part"
    mv "$gguf.part" "$gguf"
fi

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
