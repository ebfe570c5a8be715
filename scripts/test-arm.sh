#!/usr/bin/env bash
# test-arm.sh BUILD_DIR [CMAKE_ARGUMENT...]
# Cross-compiles the CPU's ops for 64-bit Arm against Debian's libraries, and runs their tests under qemu.
set -euo pipefail

build=$(realpath -m "$1")
shift
root=$build/sysroot
libraries=(boost cli11 curl4-openssl edit fmt gmock gtest icu pcre2 rapidcheck ssl utf8proc xxhash)

if [[ ! -d $root ]]; then
  mkdir -p "$build"
  mmdebstrap --quiet --variant=extract --architectures=arm64 \
    --include="$(printf 'lib%s-dev,' "${libraries[@]}")nlohmann-json3-dev,libc6-dev" bookworm "$root"
fi
export PKG_CONFIG_SYSROOT_DIR=$root PKG_CONFIG_LIBDIR=$root/usr/lib/aarch64-linux-gnu/pkgconfig
"$(dirname "$0")/configure.sh" "$build" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_SYSROOT="$root" -DCMAKE_FIND_ROOT_PATH_MODE_PROGRAM=NEVER \
  -DTIDEPOOL_CUDA=OFF -DTIDEPOOL_EMULATOR=OFF -DTIDEPOOL_TESTS=ON "$@"
cmake --build "$build" --target device_test
qemu-aarch64 -cpu max -L "$root" "$build/device_test" --gtest_brief=1 --gtest_filter="${GTEST_FILTER:-*/neon}"
