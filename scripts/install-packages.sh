#!/usr/bin/env bash
# install-packages.sh build|test|lint|deb|wheel|fuzz|arm|micromamba...
# Installs the Debian or Ubuntu packages of these groups. Runs apt only if something is missing, wherever the rest
# came from.
set -euo pipefail

missing=()

# need PACKAGE COMMAND...: the package is missing unless the command succeeds.
need() { "${@:2}" &>/dev/null || missing+=("$1"); }
program() { need "$1" command -v "${2:-$1}"; }
header() { need "$1" "${CXX:-g++}" -E -x c++ - <<<"#if !__has_include(<$2>)"$'\n#error\n#endif'; }

for group in "$@"; do
  case $group in
    build)
      program g++ "${CXX:-g++}"
      program cmake
      program ninja-build ninja
      program pkg-config
      need python3-pip python3 -m pip --version
      need ca-certificates test -s /etc/ssl/certs/ca-certificates.crt
      header libboost-dev boost/beast/version.hpp
      header libcli11-dev CLI/CLI.hpp
      header libcurl4-openssl-dev curl/curl.h
      header libedit-dev histedit.h
      header libfmt-dev fmt/core.h
      header libicu-dev unicode/ucsdet.h
      header libpcre2-dev pcre2.h
      header libssl-dev openssl/evp.h
      header libutf8proc-dev utf8proc.h
      header libxxhash-dev xxhash.h
      header nlohmann-json3-dev nlohmann/json.hpp
      ;;
    test)
      need libboost-context-dev "${CXX:-g++}" -x c++ -o /dev/null - -lboost_context <<<'int main() {}'
      header libgmock-dev gmock/gmock.h
      header libgtest-dev gtest/gtest.h
      header librapidcheck-dev rapidcheck.h
      program chromium
      program chromium-driver chromedriver
      program iproute2 ip
      ;;
    lint)
      program clang-format
      program clang-tidy
      program shellcheck
      ;;
    deb)
      program dpkg-dev dpkg-shlibdeps
      program file
      ;;
    wheel)
      need python3-dev python3-config --includes
      need python3-venv python3 -c 'import ensurepip'
      ;;
    arm)
      program g++-aarch64-linux-gnu aarch64-linux-gnu-g++
      program mmdebstrap
      program qemu-user qemu-aarch64
      ;;
    fuzz)
      program clang
      need libclang-rt-dev clang++ -fsanitize=fuzzer -x c++ -o /dev/null - <<<'extern "C" int LLVMFuzzerTestOneInput() { return 0; }'
      ;;
    micromamba) program micromamba ;;
    *) echo "unknown group '$group'" >&2 && exit 2 ;;
  esac
done

((${#missing[@]} > 0)) || exit 0
if ! command -v apt-get >/dev/null; then
  echo "no apt here; if what follows fails, install your system's equivalents of: ${missing[*]}" >&2
  exit 0
fi

apt=(env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=120)
if ((EUID != 0)); then
  command -v sudo >/dev/null || { echo "no sudo here; as root, run: apt-get install ${missing[*]}" >&2 && exit 1; }
  apt=(sudo "${apt[@]}")
fi
echo "installing ${missing[*]}" >&2
# A broken source that we do not need fails the update; the installation may still succeed.
"${apt[@]}" update -qq >&2 || true
"${apt[@]}" install -y -q --no-install-recommends "${missing[@]}" >&2
