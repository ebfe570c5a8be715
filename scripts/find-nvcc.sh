#!/usr/bin/env bash
# Prints the nvcc to build with: $CUDACXX, or else the newest on the PATH and in the usual folders of CUDA toolkits.
# Among equals it takes the first. It prints nothing if there is none.
set -uo pipefail

if [[ ${CUDACXX:-} ]]; then
  command -v "$CUDACXX"
  exit
fi
IFS=: read -ra folders <<<"$PATH"
for folder in "${folders[@]}" {"${CUDA_HOME:-}","${CUDA_PATH:-}",/usr/local/cuda*,/opt/cuda*}/bin; do
  [[ $("$folder/nvcc" --version 2>/dev/null) =~ release\ ([0-9.]+) ]] && echo "${BASH_REMATCH[1]} $folder/nvcc"
done | sort --stable --key=1,1Vr | sed -n '1s/^[^ ]* //p'
