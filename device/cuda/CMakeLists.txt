# CMake 3.25.1, which Debian 12 has, does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

radiance_gpu_backend(cuda CUDA)
target_compile_options(radiance_cuda PRIVATE --expt-relaxed-constexpr -lineinfo)
