#!/usr/bin/env bash
# Builds the example project outside the checkout, from an installed package that has been moved, and runs its tests.
# Then takes the oracle by FetchContent.
set -euo pipefail
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake --install build --prefix "$work/first" >/dev/null
mv "$work/first" "$work/moved prefix"
prefix="$work/moved prefix"
cp -r examples "$work/"
cd "$work"

if grep -rlF "$root" "$prefix"/lib*/cmake; then
  echo "The package files above point into the checkout." >&2
  exit 1
fi
ldd "$prefix/bin/radiance-diff" | grep -F "libradiance_numerics.so => $prefix/"
"$prefix/bin/radiance-diff" run --backend emulator --op l2norm --cases 5
# Each GPU module that was built must load from its new place, with a device or without one.
for backend in cuda hip; do
  [[ -e $root/build/lib/libradiance_$backend.so ]] || continue
  listing=$("$prefix/bin/radiance-diff" kernels --backend $backend 2>&1) || grep -F "there is no $backend device" <<<"$listing"
done

gpu=
if command -v "${CUDACXX:-nvcc}" >/dev/null; then gpu=cuda; fi
cmake -S examples/consumer -B installed -G Ninja -DCMAKE_PREFIX_PATH="$prefix" -DGPU="$gpu"
cmake --build installed
ctest --test-dir installed --output-on-failure --resource-spec-file "$work/examples/many-gpus/gpus.json" \
  --output-junit results.xml
# Only tests that need a GPU may be skipped.
if grep 'status="notrun"' installed/results.xml | grep -v 'name="gpu_'; then exit 1; fi

# An op of the project's own goes from loose tensors to a fixture.
own() { "$prefix/bin/radiance-diff" "$@" --plugin installed/libswiglu.so; }
floats() { python3 -c 'import array, sys; array.array("f", map(float, sys.argv[1:])).tofile(sys.stdout.buffer)' "$@"; }
floats 30 40 >gate.bin
floats 2 3 >up.bin
floats 60 120 >out.bin
own ops swiglu >/dev/null
own pack --op swiglu --input gate=gate.bin:f32:1,2 --input up=up.bin:f32:1,2 --output out=out.bin:f32:1,2 -o swiglu.h5
own check swiglu.h5
own compare swiglu.h5 swiglu.h5
own golden add swiglu.h5 --name own --dir kept --source test
own golden verify --dir kept

# A plug-in needs the headers alone.
cmake -S examples/plugins -B smallest -G Ninja -DCMAKE_PREFIX_PATH="$prefix"
cmake --build smallest
ctest --test-dir smallest --output-on-failure --no-tests=error
cc -std=c99 -Wall -Wextra -pedantic -Werror -shared -fPIC -I"$prefix/include" examples/plugins/l2norm.c -o l2norm.so -lm
"$prefix/bin/radiance-diff" run --plugin l2norm.so

# Building the whole oracle again would show little that the default build did not, so this builds one library of it.
cmake -S examples/consumer -B fetched -G Ninja -DORACLE_REPOSITORY="file://$root" \
  -DORACLE_COMMIT="$(git -C "$root" rev-parse HEAD)" -DRADIANCE_CUDA=OFF -DRADIANCE_HIP=OFF
cmake --build fetched --target conv l2norm radiance_core CMakeFiles/swiglu.dir/swiglu_plugin.cpp.o
"$prefix/bin/radiance-diff" scenario --plugin fetched/libconv.so
ctest --test-dir fetched --show-only --label-regex fixture | grep -F l2norm.fixture.pitched_rows.h5
