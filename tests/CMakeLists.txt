include(GoogleTest)

add_library(radiance_test_support STATIC support.cpp)
target_include_directories(radiance_test_support PUBLIC .)
target_link_libraries(radiance_test_support PUBLIC radiance::check radiance::device radiance::golden fmt::fmt
                      OpenMP::OpenMP_CXX GTest::gtest_main rapidcheck rapidcheck_gtest)
target_compile_definitions(radiance_test_support PRIVATE RADIANCE_DIFF="$<TARGET_FILE:radiance-diff>"
                           RADIANCE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
radiance_compile_options(radiance_test_support)

if(RADIANCE_UNITY)
  file(CONFIGURE OUTPUT empty.cpp CONTENT "int main() {}")
  add_executable(radiance_test_headers ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
  target_link_libraries(radiance_test_headers PRIVATE radiance_test_support)
  target_compile_options(radiance_test_headers PRIVATE -O0)
  target_precompile_headers(radiance_test_headers PRIVATE <gtest/gtest.h> <rapidcheck.h> <fmt/format.h> <filesystem>)
endif()

# radiance_tests(NAME GLOB...) makes one GoogleTest program. Its tests are found when ctest runs.
function(radiance_tests name)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE radiance_test_support)
  # Tests spend their time in the libraries, and their macros are slow to optimise.
  target_compile_options(${name} PRIVATE -O0)
  radiance_compile_options(${name})
  if(RADIANCE_UNITY)
    target_precompile_headers(${name} REUSE_FROM radiance_test_headers)
  endif()
  add_dependencies(${name} radiance-diff)
  # Properties have a fixed seed. RC_PARAMS=seed=N in the environment comes later and wins.
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES ENVIRONMENT_MODIFICATION "RC_PARAMS=string_prepend:seed=1 ")
endfunction()

# Each folder with a CMakeLists.txt tests one part of the product.
file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt tools/*/CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
