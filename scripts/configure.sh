#!/usr/bin/env bash
# configure.sh BUILD_DIR [CMAKE_ARGUMENT...]
# Configures a build for this machine's GPUs, if it has any. The arguments override that choice.
set -euo pipefail

build=$1
shift
PATH=$PATH:/usr/local/cuda/bin

# Such as "86-real;89-real". Fails if there is no card, or one that this nvcc cannot compile for.
local_architectures() {
  local cards known list=
  cards=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | tr -d . | sort -u) || return 1
  known=$(nvcc --list-gpu-code) || return 1
  for card in $cards; do
    [[ $card =~ ^[0-9]+$ ]] && ((card >= 75)) && grep -qx "sm_$card" <<<"$known" || return 1
    [[ $card == 90 ]] && card=90a # with Hopper's own instructions
    list+="${list:+;}$card-real"
  done
  [[ $list ]] && echo "$list"
}

options=()
if architectures=$(local_architectures 2>/dev/null); then options+=("-DCMAKE_CUDA_ARCHITECTURES=$architectures"); fi
if [[ ! -f $build/CMakeCache.txt ]]; then
  options+=(-G Ninja)
elif grep -q '^CMAKE_CUDA_COMPILER:.*NOTFOUND' "$build/CMakeCache.txt" && command -v nvcc >/dev/null; then
  options+=(-U CMAKE_CUDA_COMPILER) # installed since the last time
fi
if nvidia-smi -L &>/dev/null && ! command -v "${CUDACXX:-nvcc}" >/dev/null; then
  echo "there is a GPU but no nvcc, so this build runs on the CPU only; install the CUDA toolkit to use it" >&2
fi
cmake -S "$(dirname "$0")/.." -B "$build" "${options[@]}" "$@" >/dev/null
