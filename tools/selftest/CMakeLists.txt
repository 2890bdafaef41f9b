radiance_library(selftest *.cpp kernels/*.cpp subjects/*.cpp families/*/*.cpp blocks/*.cpp)
target_link_libraries(radiance_selftest PUBLIC radiance::check
                      PRIVATE radiance::device nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
# A family's shared kernels and faults are listed by hand. Any other file there is one op's own.
file(GLOB op_files CONFIGURE_DEPENDS families/*/*.cpp)
list(FILTER op_files EXCLUDE REGEX "(faults|kernels)[.]cpp$")
set_source_files_properties(${op_files} generated.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
list(TRANSFORM op_files REPLACE ".*/(.*)[.]cpp" "OP(\\1)")
list(JOIN op_files " " op_files)
set_source_files_properties(subjects/op_file.cpp PROPERTIES COMPILE_DEFINITIONS "OP_FILES=${op_files}")
# The tables and the reports are quick to run and slow to optimise.
file(GLOB tables subjects/*.cpp families/*/*faults.cpp)
set_source_files_properties(${tables} blocks/subjects.cpp PROPERTIES COMPILE_OPTIONS -O1)
set_source_files_properties(report.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(kernels/arithmetic.cpp kernels/matrix.cpp kernels/array.cpp kernels/host.cpp
                            PROPERTIES COMPILE_OPTIONS -O3)

target_link_libraries(radiance-diff PRIVATE radiance::selftest)

if(RADIANCE_HAS_CUDA)
  add_subdirectory(cuda)
endif()
