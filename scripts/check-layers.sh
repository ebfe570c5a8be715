#!/usr/bin/env bash
# Fails if an include points up the layers, or if CUDA is seen outside its back end.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

layers=(base format text device kv model plan engine service eval server cli api)
found=$(
  for ((i = 0; i + 1 < ${#layers[@]}; ++i)); do
    above=$(IFS='|' && echo "${layers[*]:i+1}")
    grep -rnE "#include \"($above)/" "src/${layers[i]}"
  done
  grep -rnE '#include (<cuda|".*\.cuh")' src python include --exclude-dir=cuda
)
[[ -z $found ]] || { printf 'these includes point the wrong way:\n%s\n' "$found" >&2 && exit 1; }
