#!/usr/bin/env bash
# install-python.sh VENV: a virtual environment with the packages of the tests and linters.
set -euo pipefail

venv=$1
requirements=$(dirname "$0")/../tests/python/requirements.txt

cmp -s "$requirements" "$venv/requirements.txt" && exit 0
echo "installing the tests' Python packages into $venv (several GB, once)" >&2
[[ -x $venv/bin/pip ]] || python3 -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile -r "$requirements"
cp "$requirements" "$venv/requirements.txt"
