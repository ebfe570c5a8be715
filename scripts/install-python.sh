#!/usr/bin/env bash
# install-python.sh VENV: a virtual environment with the packages of the tests and linters.
set -euo pipefail

venv=$1
requirements=$(dirname "$0")/../tests/python/requirements.txt
vocabularies=$(dirname "$0")/../tests/python/vocabularies.txt

cat "$requirements" "$vocabularies" | cmp -s - "$venv/requirements.txt" && exit 0
echo "installing the tests' Python packages into $venv (several GB, once)" >&2
[[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
install=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile)
"${install[@]}" -r "$requirements"
"${install[@]}" --no-deps --ignore-requires-python -r "$vocabularies"
cat "$requirements" "$vocabularies" >"$venv/requirements.txt"
