// Lets the GPU examples compile as CUDA and as HIP.
#pragma once

#include <stdexcept>

#ifdef __HIP__
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
using Stream = hipStream_t;
constexpr const char* backend = "hip";
inline void check_launch() {
  if (const hipError_t status = hipGetLastError()) throw std::runtime_error(hipGetErrorString(status));
}
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
using Stream = cudaStream_t;
constexpr const char* backend = "cuda";
inline void check_launch() {
  if (const cudaError_t status = cudaGetLastError()) throw std::runtime_error(cudaGetErrorString(status));
}
#endif
