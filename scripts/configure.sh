#!/usr/bin/env bash
# configure.sh BUILD_DIR [CMAKE_ARGUMENT...]
# Configures a build for this machine's GPUs, if it has any. The arguments override that choice.
set -euo pipefail

build=$1
shift
scripts=$(dirname "$0")
nvcc=$("$scripts/find-nvcc.sh") || true

# Such as "86-real;89-real". Fails if there is no card, or one that this nvcc cannot compile for.
local_architectures() {
  local cards known list=
  cards=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | tr -d . | sort -u) || return 1
  known=$("$nvcc" --list-gpu-code) || return 1
  for card in $cards; do
    [[ $card =~ ^[0-9]+$ ]] && ((card >= 75)) && grep -qx "sm_$card" <<<"$known" || return 1
    [[ $card == 90 ]] && card=90a # with Hopper's own instructions
    list+="${list:+;}$card-real"
  done
  [[ $list ]] && echo "$list"
}

options=()
if architectures=$(local_architectures 2>/dev/null); then options+=("-DCMAKE_CUDA_ARCHITECTURES=$architectures"); fi
[[ -f $build/CMakeCache.txt ]] || options+=(-G Ninja)
if nvidia-smi -L &>/dev/null && [[ -z $nvcc ]]; then
  echo "there is a GPU but no nvcc, so this build runs on the CPU only; install the CUDA toolkit to use it" >&2
fi
cmake -S "$scripts/.." -B "$build" "${options[@]}" "$@" >/dev/null
