radiance_gpu_backend(hip HIP)
