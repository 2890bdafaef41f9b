# Finds the GPU toolchains. Neither is required unless RADIANCE_CUDA or RADIANCE_HIP is ON.

include(CheckLanguage)

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 90 CACHE STRING "CUDA targets, from 80 up")
endif()
set(CMAKE_HIP_ARCHITECTURES gfx1201 gfx1100 gfx942 CACHE STRING "AMD targets")

foreach(language CUDA HIP)
  set(RADIANCE_HAS_${language} OFF)
  if(RADIANCE_${language} STREQUAL AUTO)
    check_language(${language})
  endif()
  if(RADIANCE_${language} AND (CMAKE_${language}_COMPILER OR NOT RADIANCE_${language} STREQUAL AUTO))
    enable_language(${language})
    set(RADIANCE_HAS_${language} ON)
  endif()
  message(STATUS "${language} back end: ${RADIANCE_HAS_${language}}")
endforeach()
