// What a kernel needs of its platform, for CUDA, HIP and the emulator alike.
//
// A kernel is a struct that holds its arguments:
//   struct Scale {
//     static constexpr int threads = 128;
//     static constexpr int resident_blocks = 4;    // optional: CUDA leaves registers for this many per multiprocessor
//     int block_threads;                           // optional: this launch has fewer than `threads`
//     int cluster_blocks;                          // optional: on Hopper, this many neighbours in x form a cluster
//     struct Shared { float tile[128]; };          // optional
//     RADIANCE_DEVICE void operator()(Shared&) const;  // without the parameter if there is no Shared
//     RADIANCE_DEVICE void warm_cache() const;     // optional: on Hopper, runs while the kernel before still does
//   };
//   gpu::launch(stream, {blocks}, Scale{...});
// If the struct has a type `Guess`, warm_cache() returns one on every platform, and operator() takes it last.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>

#include "radiance/core/error.hpp"

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#define RADIANCE_HIP 1
#define RADIANCE_GPU_API(name) hip##name
#elif defined(__CUDACC__)
#include <cuda_runtime.h>
#define RADIANCE_CUDA 1
#define RADIANCE_GPU_API(name) cuda##name
#else
#include "radiance/device/emulator.hpp"
#define RADIANCE_EMULATOR 1
#endif

#ifdef RADIANCE_EMULATOR
#define RADIANCE_DEVICE inline
#define RADIANCE_UNROLL
#define RADIANCE_NO_UNROLL
#else
#define RADIANCE_DEVICE __device__ __forceinline__
#define RADIANCE_UNROLL _Pragma("unroll")
#define RADIANCE_NO_UNROLL _Pragma("unroll 1")
#endif

#if defined(RADIANCE_CUDA) && __CUDA_ARCH__ >= 900
#define RADIANCE_HOPPER 1
#endif

namespace radiance::gpu {

template <class Kernel>
concept HasShared = requires { typename Kernel::Shared; };

template <class Kernel>
constexpr std::size_t shared_bytes() {
  if constexpr (HasShared<Kernel>) return sizeof(typename Kernel::Shared);
  return 0;
}

template <class Kernel>
constexpr int resident_blocks() {
  if constexpr (requires { Kernel::resident_blocks; }) return Kernel::resident_blocks;
  return 0;
}

template <class Kernel>
int block_threads(const Kernel& kernel) {
  if constexpr (requires { kernel.block_threads; }) return kernel.block_threads;
  return Kernel::threads;
}

template <class Kernel, class... Guess>
RADIANCE_DEVICE void run_after_previous(const Kernel& kernel, [[maybe_unused]] void* shared, const Guess&... guess) {
#ifdef RADIANCE_HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if constexpr (HasShared<Kernel>) {
    kernel(*static_cast<typename Kernel::Shared*>(shared), guess...);
  } else {
    kernel(guess...);
  }
}

/// On Hopper a launch overlaps the kernel before it. Until that one has finished, only the cache may be warmed.
template <class Kernel>
RADIANCE_DEVICE void run_thread(const Kernel& kernel, void* shared) {
  if constexpr (requires { typename Kernel::Guess; }) {
    run_after_previous(kernel, shared, kernel.warm_cache());
  } else {
#ifdef RADIANCE_HOPPER
    if constexpr (requires { kernel.warm_cache(); }) kernel.warm_cache();
#endif
    run_after_previous(kernel, shared);
  }
}

template <class To, class From>
RADIANCE_DEVICE To bit_cast(const From& value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

#ifdef RADIANCE_EMULATOR

using emulator::Grid;
using emulator::sync_block;

inline int thread_index() { return emulator::place.thread; }
inline Grid block_index() { return emulator::place.block; }
inline Grid grid_size() { return emulator::place.grid; }
inline int wave_size() { return emulator::place.wave_size; }
inline void sync_wave() { emulator::sync_lanes(wave_size()); }
inline void fence_device() {}

/// The value that lane `source` of this thread's group of `width` lanes passed.
template <class T>
T shuffle(T value, int source, int width = 32) {
  const int group = width > 32 ? wave_size() : 32;
  const int lane = (thread_index() % group & ~(width - 1)) + (source & (width - 1));
  std::memcpy(&value, emulator::exchange(&value, sizeof value, group) + lane % group * emulator::exchange_bytes,
              sizeof value);
  return value;
}

// Fibers switch only at barriers, so a plain update is atomic.
template <class T>
T atomic_add(T* address, T value) {
  const T before = *address;
  *address = before + value;
  return before;
}

template <class T>
T atomic_compare_exchange(T* address, T expected, T value) {
  const T before = *address;
  if (before == expected) *address = value;
  return before;
}

inline float fast_exp(float x) { return std::exp2(x * 1.442695041F); }
inline float fast_log(float x) { return std::log2(x) * 0.693147181F; }
inline float fast_rsqrt(float x) { return 1 / std::sqrt(x); }
inline float fast_divide(float x, float y) { return x * (1 / y); }

template <class Kernel>
void launch(void* stream, Grid grid, const Kernel& kernel) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  emulator::launch(stream, grid, block_threads(kernel), shared_bytes<Kernel>(),
                   [kernel](void* shared) { run_thread(kernel, shared); });
}

#else

struct Grid {
  int x = 1;
  int y = 1;
  int z = 1;
};

RADIANCE_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
RADIANCE_DEVICE Grid block_index() {
  return {static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.z)};
}
RADIANCE_DEVICE Grid grid_size() {
  return {static_cast<int>(gridDim.x), static_cast<int>(gridDim.y), static_cast<int>(gridDim.z)};
}
RADIANCE_DEVICE void sync_block() { __syncthreads(); }
RADIANCE_DEVICE void fence_device() { __threadfence(); }

template <class T>
RADIANCE_DEVICE T atomic_add(T* address, T value) {
  return atomicAdd(address, value);
}
/// Returns what the address held.
template <class T>
RADIANCE_DEVICE T atomic_compare_exchange(T* address, T expected, T value) {
  return atomicCAS(address, expected, value);
}

#ifdef RADIANCE_CUDA
RADIANCE_DEVICE constexpr int wave_size() { return 32; }
RADIANCE_DEVICE void sync_wave() { __syncwarp(); }
template <class T>
RADIANCE_DEVICE T shuffle(T value, int source, int width = 32) {
  return __shfl_sync(0xFFFFFFFF, value, source, width);
}
// Unlike __expf and __fdividef, these two spend no instructions on subnormals.
RADIANCE_DEVICE float fast_exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041F));
  return x;
}
RADIANCE_DEVICE float fast_divide(float x, float y) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return x * y;
}
RADIANCE_DEVICE float fast_log(float x) { return __logf(x); }
RADIANCE_DEVICE float fast_rsqrt(float x) { return rsqrtf(x); }
#else
// CDNA runs waves of 64, and HIP runs RDNA in waves of 32.
#ifdef __GFX9__
RADIANCE_DEVICE constexpr int wave_size() { return 64; }
#else
RADIANCE_DEVICE constexpr int wave_size() { return 32; }
#endif
RADIANCE_DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
  __builtin_amdgcn_wave_barrier();
}
template <class T>
RADIANCE_DEVICE T shuffle(T value, int source, int width = 32) {
  const int lane = (thread_index() % wave_size() & ~(width - 1)) + (source & (width - 1));
  return bit_cast<T>(__builtin_amdgcn_ds_bpermute(4 * lane, bit_cast<int>(value)));
}
RADIANCE_DEVICE float fast_exp(float x) { return __builtin_amdgcn_exp2f(x * 1.442695041F); }
RADIANCE_DEVICE float fast_log(float x) { return __builtin_amdgcn_logf(x) * 0.693147181F; }
RADIANCE_DEVICE float fast_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }
RADIANCE_DEVICE float fast_divide(float x, float y) { return x * __builtin_amdgcn_rcpf(y); }
#endif

inline void check(RADIANCE_GPU_API(Error_t) status) {
  if (status == RADIANCE_GPU_API(Success)) return;
  const std::string cause = RADIANCE_GPU_API(GetErrorString)(status);
#ifdef RADIANCE_CUDA
  const bool lacks_code = status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion;
#else
  const bool lacks_code = status == hipErrorNoBinaryForGpu || status == hipErrorInvalidImage;
#endif
  if (!lacks_code && status != RADIANCE_GPU_API(ErrorInvalidDeviceFunction)) throw DeviceError(cause);
  throw NoDevice("the kernel has no code for this card (" + cause + "); `radiance-diff doctor` says what to build");
}

#ifdef RADIANCE_CUDA

/// What a block can have. RADIANCE_SHARED_KIB lowers it, to test the kernels that a smaller card would run.
inline std::size_t most_shared_bytes() {
  static const std::size_t answer = [] {
    int device = 0;
    int bytes = 0;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    const char* const cap = std::getenv("RADIANCE_SHARED_KIB");
    return cap != nullptr && std::atoi(cap) < bytes >> 10 ? std::atoi(cap) << 10 : bytes;
  }();
  return answer;
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::threads, resident_blocks<Kernel>())
    entry(const __grid_constant__ Kernel kernel) {
  extern __shared__ __attribute__((aligned(128))) unsigned char shared[];
  run_thread(kernel, shared);
}

/// A launch may overlap only if the code that the device will run has the wait. Graphs can record it from CUDA 12.3 on.
template <class Kernel>
bool may_overlap() {
  static const bool answer = [] {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, entry<Kernel>));
    return attributes.ptxVersion >= 90 && CUDART_VERSION >= 12030 && std::getenv("RADIANCE_NO_OVERLAP") == nullptr;
  }();
  return answer;
}

template <class Kernel>
void launch(void* stream, Grid grid, const Kernel& kernel) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  constexpr std::size_t bytes = shared_bytes<Kernel>();
  if constexpr (bytes > 48 << 10) {
    if (bytes > most_shared_bytes())
      throw DeviceError("the kernel needs " + std::to_string(bytes) + " bytes of shared memory, and the card has less");
    check(cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  }
  cudaLaunchAttribute options[2] = {};
  unsigned count = 0;
  if (may_overlap<Kernel>()) {
    options[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    options[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if constexpr (requires { kernel.cluster_blocks; }) {
    options[count].id = cudaLaunchAttributeClusterDimension;
    options[count++].val.clusterDim = {static_cast<unsigned>(kernel.cluster_blocks), 1, 1};
  }
  const cudaLaunchConfig_t configuration{dim3(grid.x, grid.y, grid.z),
                                         dim3(block_threads(kernel)),
                                         bytes,
                                         static_cast<cudaStream_t>(stream),
                                         options,
                                         count};
  check(cudaLaunchKernelEx(&configuration, entry<Kernel>, kernel));
}

#else

template <class Kernel>
__global__ void __launch_bounds__(Kernel::threads) entry(const Kernel kernel) {
  extern __shared__ __attribute__((aligned(128))) unsigned char shared[];
  run_thread(kernel, shared);
}

template <class Kernel>
void launch(void* stream, Grid grid, const Kernel& kernel) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  constexpr std::size_t bytes = shared_bytes<Kernel>();
  static_assert(bytes <= 64 << 10, "AMD GPUs give a block 64 KiB of shared memory");
  entry<<<dim3(grid.x, grid.y, grid.z), block_threads(kernel), bytes, static_cast<hipStream_t>(stream)>>>(kernel);
  check(hipGetLastError());
}

#endif
#endif

/// Lets the stream's next kernel take its place on the device, where it waits for this one to finish.
RADIANCE_DEVICE void admit_next_kernel() {
#ifdef RADIANCE_HOPPER
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Asks for a line to be brought into the last-level cache.
RADIANCE_DEVICE void prefetch([[maybe_unused]] const void* address) {
#ifdef RADIANCE_CUDA
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

/// The same for a range, which must be aligned to 16 bytes at both ends.
RADIANCE_DEVICE void prefetch([[maybe_unused]] const void* address, [[maybe_unused]] int bytes) {
#ifdef RADIANCE_HOPPER
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

/// Always fused, so that the bits do not depend on what the compiler chooses to contract.
RADIANCE_DEVICE float multiply_add(float left, float right, float addend) { return fmaf(left, right, addend); }

template <class T>
RADIANCE_DEVICE T shuffle_xor(T value, int mask, int width = 32) {
#ifdef RADIANCE_CUDA
  return __shfl_xor_sync(0xFFFFFFFF, value, mask, width);
#else
  return shuffle(value, thread_index() ^ mask, width);
#endif
}

/// The sum over each aligned group of `Width` lanes, up to 32, in every lane. It is the same for both wave sizes.
template <int Width = 32>
RADIANCE_DEVICE float lane_sum(float value) {
#ifdef RADIANCE_EMULATOR
  // The same tree, after one exchange instead of one per level.
  const std::byte* const lanes = emulator::exchange(&value, sizeof value, 32);
  const int first = thread_index() % 32 / Width * Width;
  float values[Width];
  for (int i = 0; i < Width; ++i) std::memcpy(&values[i], lanes + (first + i) * emulator::exchange_bytes, sizeof value);
  for (int half = Width / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) values[i] += values[i + half];
  }
  return values[0];
#else
  RADIANCE_UNROLL
  for (int mask = Width / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
#endif
}

}  // namespace radiance::gpu
