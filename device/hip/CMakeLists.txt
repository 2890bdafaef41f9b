radiance_gpu_backend(hip HIP)
target_compile_options(radiance_hip PRIVATE -fno-strict-aliasing)
