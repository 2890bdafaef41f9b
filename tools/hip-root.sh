#!/usr/bin/env bash
# hip-root.sh DIR: assembles just enough of a ROCm tree in DIR to compile and link HIP for current AMD GPUs, from
# Debian's clang and HIP runtime and conda-forge's device libraries. A real ROCm 6 or 7 needs none of this.
set -euo pipefail
root=$(realpath -m "${1:?usage: hip-root.sh DIR}")
[[ -e $root/complete ]] && exit 0

source "$(dirname "$0")/packages.sh"
install_packages clang-19 clang-tools-19 lld-19 llvm-19 libamdhip64-dev
micromamba create --yes --quiet --prefix "$root/device-libs" --channel conda-forge --no-deps rocm-device-libs=6.4.3

mkdir -p "$root/include" "$root/share" "$root/lib/cmake/hip-lang"
ln -sfn "$root/device-libs/lib/amdgcn" "$root/amdgcn"
ln -sfn /usr/include/hip "$root/include/hip"
ln -sfn /usr/share/hip "$root/share/hip"
runtime=$(dpkg -L libamdhip64-dev | grep '/libamdhip64.so$')
ln -sf "$runtime" "$root/lib/"

# Debian's HIP 5.2 headers fence through a function that newer device libraries dropped. The strongest fence of each
# scope stands in for it.
cat >"$root/include/fence.h" <<'HEADER'
#include <hip/hip_runtime.h>
#if defined(__HIP_DEVICE_COMPILE__) && HIP_VERSION < 50300000
extern "C" __device__ __forceinline__ void __atomic_work_item_fence(__cl_mem_fence_flags, __memory_order,
                                                                    __memory_scope scope) {
  if (scope == __memory_scope_work_group) return __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "workgroup");
  if (scope == __memory_scope_device) return __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent");
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
}
#endif
HEADER

# What CMake's enable_language(HIP) looks for.
cat >"$root/lib/cmake/hip-lang/hip-lang-config.cmake" <<CONFIG
set(_CMAKE_HIP_DEVICE_RUNTIME_TARGET hip-lang::device)
if(TARGET hip-lang::device)
  return()
endif()
add_library(hip-lang::device INTERFACE IMPORTED)
target_link_libraries(hip-lang::device INTERFACE "$runtime")
target_compile_options(hip-lang::device INTERFACE "\$<\$<COMPILE_LANGUAGE:HIP>:-include$root/include/fence.h>")
CONFIG

cat >"$root/toolchain.cmake" <<CACHE
set(CMAKE_HIP_COMPILER clang++-19 CACHE STRING "")
set(CMAKE_HIP_COMPILER_ROCM_ROOT "$root" CACHE PATH "")
set(CMAKE_HIP_FLAGS "--rocm-path=$root" CACHE STRING "")
CACHE
touch "$root/complete"
echo "Configure with: cmake --preset default -C $root/toolchain.cmake"
