# In a folder of its own, because a source file has one language per folder.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

add_library(radiance_selftest_cuda MODULE ../blocks/kernels.cpp)
set_source_files_properties(../blocks/kernels.cpp PROPERTIES LANGUAGE CUDA)
set_target_properties(radiance_selftest_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
target_include_directories(radiance_selftest_cuda PRIVATE ../include ${PROJECT_SOURCE_DIR}/device/include)
target_compile_options(radiance_selftest_cuda PRIVATE --expt-relaxed-constexpr)
target_link_libraries(radiance_selftest_cuda PRIVATE radiance::core)
add_dependencies(radiance-diff radiance_selftest_cuda)
