find_package(nlohmann_json REQUIRED)

radiance_library(selftest *.cpp kernels/*.cpp subjects/*.cpp families/*/*.cpp blocks/*.cpp)
target_link_libraries(radiance_selftest PUBLIC radiance::check
                      PRIVATE radiance::device nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
# The tables and the reports are quick to run and slow to optimise.
file(GLOB tables subjects/*.cpp families/*/*faults.cpp)
set_source_files_properties(${tables} blocks/subjects.cpp PROPERTIES COMPILE_OPTIONS -O1)
set_source_files_properties(report.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(kernels/arithmetic.cpp kernels/matrix.cpp kernels/array.cpp PROPERTIES COMPILE_OPTIONS -O3)

target_link_libraries(radiance-diff PRIVATE radiance::selftest)

if(RADIANCE_HAS_CUDA)
  add_subdirectory(cuda)
endif()
