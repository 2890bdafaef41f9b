# .ci/background/fuzz.sh links these with libFuzzer. Here they are only compiled, so that they keep up with the readers.
add_library(radiance_fuzz_targets OBJECT graph.cpp npy.cpp npz.cpp safetensors.cpp)
target_link_libraries(radiance_fuzz_targets PRIVATE radiance::golden)
target_compile_options(radiance_fuzz_targets PRIVATE -O0)
radiance_compile_options(radiance_fuzz_targets)
