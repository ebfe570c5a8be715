#!/usr/bin/env bash
# install-llama-cpp.sh PREFIX: conda-forge's build of llama.cpp, which the tests compare quantised models with.
# Without it those tests are skipped, so this never fails.
set -uo pipefail

prefix=$(realpath -m "$1")
package='llama.cpp=9222=cpu*'

[[ -x $prefix/bin/llama-quantize ]] && exit 0
installer=$(type -P micromamba mamba conda | head -n 1)
if [[ -z $installer ]]; then
  # Only some releases of Debian and Ubuntu have it.
  apt-cache show micromamba &>/dev/null && "$(dirname "$0")/install-packages.sh" micromamba
  installer=$(type -P micromamba)
fi
if [[ -z $installer ]]; then
  echo "the comparison with llama.cpp is skipped; install micromamba to run it" >&2
elif ! "$installer" create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge "$package" >&2; then
  echo "the comparison with llama.cpp is skipped, since $package could not be installed" >&2
fi
