#!/usr/bin/env bash
# Runs libFuzzer, with ASan and UBSan, on the readers that this project wrote. FUZZ_RUNS sets the inputs per reader.
set -euo pipefail

out=build/fuzz
rm -rf "$out"
mkdir -p "$out"/{objects,targets}
"$RADIANCE_VENV/bin/python" tests/fuzz/seeds.py "$out/corpus"

read -ra hdf5_flags <<<"$(pkg-config --cflags hdf5)"
read -ra libraries <<<"$(pkg-config --libs hdf5 zlib fmt)"
flags=(-std=c++20 -O1 -gline-tables-only "-fsanitize=address,undefined,fuzzer-no-link" -fno-sanitize-recover=all)
includes=(-I"$PWD/core/include" -I"$PWD/golden/include" "${hdf5_flags[@]}")
compile() { (cd "$1" && xargs -n 1 -P "$(nproc)" clang++-19 "${flags[@]}" "${includes[@]}" -c); }
realpath core/{format,graph,settings,tensor}.cpp golden/formats/{bytes,container,graph_text,hdf5,hdf5_read,numpy,safetensors,spellings,weights}.cpp |
  compile "$out/objects"
realpath tests/fuzz/*.cpp | compile "$out/targets"

for target in graph npy npz safetensors; do
  clang++-19 "${flags[@]}" -fsanitize=fuzzer "$out/targets/$target.o" "$out"/objects/*.o "${libraries[@]}" -o "$out/$target"
  if ! "$out/$target" -seed=1 -runs="${FUZZ_RUNS:-200000}" -max_len=2048 -timeout=20 -artifact_prefix="$out/" \
    "$out/corpus/$target" 2>"$out/$target.log"; then
    tail -n 80 "$out/$target.log"
    exit 1
  fi
  echo "$target: $(grep DONE "$out/$target.log")"
done
