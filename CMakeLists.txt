cmake_minimum_required(VERSION 3.25)
project(radiance-oracle VERSION 0.1.1 LANGUAGES C CXX
        DESCRIPTION "A correctness oracle for LLM-serving GPU kernels")

option(RADIANCE_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(RADIANCE_WERROR "Treat warnings as errors" OFF)
set(RADIANCE_CUDA AUTO CACHE STRING "Build the CUDA back end: AUTO, ON or OFF")
set(RADIANCE_HIP AUTO CACHE STRING "Build the HIP back end: AUTO, ON or OFF")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/targets.cmake)
include(cmake/backends.cmake)

find_package(fmt REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

add_subdirectory(core)
add_subdirectory(reference)
add_subdirectory(fixtures)
add_subdirectory(device)
add_subdirectory(golden)
add_subdirectory(check)
add_subdirectory(tools)
add_subdirectory(python)

include(cmake/start_fast.cmake)
radiance_prefer_static_hdf5(radiance-diff)
include(cmake/install.cmake)

if(RADIANCE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
