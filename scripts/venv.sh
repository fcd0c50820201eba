# Sourced by start.sh and test.sh, with $root set. Installs what is missing into .venv.

venv=$root/.venv

find_python() {
    for name in python3 python3.14 python3.13 python3.12 python3.11; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    echo "llm-server needs Python 3.11 or later." >&2
    return 1
}

# install REQUIREMENTS_FILE: does nothing if that file was installed, unchanged, in this folder.
install() {
    local stamp=$venv/$1.installed wanted python
    wanted="$root $(cat "$root/$1" "$root/pyproject.toml" | cksum)"
    if "$venv/bin/python" -c '' 2>/dev/null && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then
        return
    fi
    echo "Installing $1 into $venv. This is needed once." >&2
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        python=$(find_python)
        "$python" -m venv --clear "$venv" || {
            echo "Could not make a venv. On Debian and Ubuntu: apt install python3-venv" >&2
            return 1
        }
    fi
    local pip=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check)
    "${pip[@]}" --requirement "$root/$1" >&2
    "${pip[@]}" --no-deps --editable "$root" >&2
    echo "$wanted" >"$stamp"
}
