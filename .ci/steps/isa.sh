#!/usr/bin/env bash
# Checks the gfx1201 code of the HIP build: 16-byte loads in the conv, WMMA in the GEMM, and no spills in any kernel.
# tools/hip-root.sh has installed the LLVM tools.
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

for source in device/kernels/*/*.cpp; do
  name=$work/$(basename "$source" .cpp)
  object=$(find build/device/hip -name "$(basename "$source").o")
  llvm-objcopy-19 --dump-section ".hip_fatbin=$name.bundle" "${object:?build the HIP back end first}" /dev/null
  clang-offload-bundler-19 --unbundle --type o --targets hipv4-amdgcn-amd-amdhsa--gfx1201 \
    --input "$name.bundle" --output "$name.elf"
done

# require FILE KERNEL INSTRUCTION: every kernel whose name matches has the instruction, and there is such a kernel.
require() {
  llvm-objdump-19 --disassemble --demangle "$work/$1.elf" | awk -v kernel="$2" -v instruction="$3" '
    /^[0-9a-f]+ </ { name = $0; if (name ~ kernel) count[name] = 0 }
    name in count && $1 ~ instruction { ++count[name] }
    END {
      for (name in count) { ++kernels; if (count[name] == 0) { print "no " instruction " in " name; exit 1 } }
      print kernels + 0 " kernels match " kernel ", each with " instruction
      exit kernels == 0
    }'
}
require conv 'ConvPrefill<radiance::gpu::(Bf16|F16)>' global_load_b128
require conv 'ConvPrefill<radiance::gpu::(Bf16|F16)>' global_store_b128
require gemm 'Gemm' v_wmma_f32_16x16x16

llvm-readelf-19 --notes "$work"/*.elf | llvm-cxxfilt-19 | awk '
  $1 == ".name:" { name = $0; ++kernels }
  $1 ~ /^\.(private_segment_fixed_size|vgpr_spill_count):/ && $2 > 0 { print "spill: " $1, $2 name; ++spills }
  END { print kernels + 0 " kernels, " spills + 0 " spills to memory"; exit kernels == 0 || spills > 0 }'
