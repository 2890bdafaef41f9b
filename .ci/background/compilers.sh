#!/usr/bin/env bash
# The other toolchains that users have. python.sh builds and tests the whole product with the oldest of them too.
set -euo pipefail
source .ci/tools.sh
use_oldest_tools

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
options=(--preset default -DRADIANCE_CUDA=OFF -DRADIANCE_HIP=OFF -DRADIANCE_VECTOR_LEVELS= -DRADIANCE_UNITY=ON)

echo "A missing library is named, with the command that installs it"
if cmake "${options[@]}" -B "$work/bare" -DCMAKE_DISABLE_FIND_PACKAGE_{HDF5,CLI11}=ON >"$work/log" 2>&1; then exit 1; fi
grep -F "apt-get install libhdf5-dev libcli11-dev" "$work/log"

"$CMAKE_EXECUTABLE" "${options[@]}" -B "$work/old" >/dev/null
# compile TARGET PATTERN COMPILER...: those of the target's C++ compilations that match, with another compiler.
compile() {
  ninja -C "$work/old" -t commands "$1" | grep -E "^[^ ]*-11 .*[.]c(pp|xx)$" | grep -E "$2" | sed "s|^[^ ]*|${*:3}|" |
    (cd "$work/old" && xargs -d '\n' -n 1 -P "$(nproc)" sh -c)
}

echo "g++ 11 and fmt 8"
oldest=("$CXX" -isystem "$cache/fmt-oldest/include" -Werror=invalid-pch)
compile all 'cmake_pch.hxx.cxx$' "${oldest[@]}"
compile all '[^x]$|_cxx.cxx$' "${oldest[@]}" -fsyntax-only

echo "aarch64 and fmt 12"
newest=(aarch64-linux-gnu-g++ -isystem "$cache/fmt-newest/include")
compile radiance-diff . "${newest[@]}" -fsyntax-only
compile radiance_numerics /numerics/ "${newest[@]}"

echo "clang, with the unsigned char of aarch64"
CC=clang-19 CXX=clang++-19 cmake "${options[@]}" -B "$work/clang" -DRADIANCE_TESTS=OFF \
  -DCMAKE_CXX_FLAGS=-funsigned-char -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG >/dev/null
cmake --build "$work/clang" --parallel "$(nproc)" -- --quiet
"$work/clang/bin/radiance-diff" golden verify --dir golden/data | tail -n 1
"$work/clang/bin/radiance-diff" doctor --backend emulator
