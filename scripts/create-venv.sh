#!/bin/sh
# Usage: create-venv.sh PYTHON VERSION DIRECTORY
# Creates a Python VERSION virtual environment in DIRECTORY. If it is missing, uv finds or downloads it.
set -eu
python=$1 version=$2 directory=$3

has_version() {
    "$1" -c "import sys; sys.exit(not sys.version.startswith('$version.'))" 2>/dev/null
}

if has_version "$directory/bin/python"; then
    exit
fi
if [ -e "$directory/.installed" ]; then  # the Makefile created it for another Python
    rm -rf "$directory"
elif [ -e "$directory/pyvenv.cfg" ]; then
    echo "error: $directory is not a Python $version environment; remove it, or pass VENV=DIRECTORY to make" >&2
    exit 1
fi
for candidate in "$python" "python$version"; do
    if has_version "$candidate"; then
        exec "$candidate" -m venv "$directory"
    fi
done
uv=$(command -v uv) || {
    "$python" -m venv build/uv
    build/uv/bin/python -m pip install --quiet uv
    uv=build/uv/bin/uv
}
"$uv" venv --quiet --no-project --seed --python "$version" "$directory"
