cmake_minimum_required(VERSION 3.22)
project(radiance-oracle VERSION 0.1.1 LANGUAGES C CXX
        DESCRIPTION "A correctness oracle for LLM-serving GPU kernels")

option(RADIANCE_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(RADIANCE_PYTHON "Build the Python module. pip turns this on" OFF)
option(RADIANCE_THIS_MACHINE "Leave out the GPU kernels and vector levels that this machine cannot run" OFF)
option(RADIANCE_WERROR "Treat warnings as errors" OFF)
set(RADIANCE_CUDA AUTO CACHE STRING "Build the built-in kernels for CUDA: AUTO, ON or OFF")
set(RADIANCE_HIP AUTO CACHE STRING "Build the built-in kernels for HIP: AUTO, ON or OFF")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(cmake/targets.cmake)
include(cmake/dependencies.cmake)
include(cmake/machine.cmake)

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
