# Fibers need only the library's few lines of assembly, which suit the headers of any recent release.
find_path(RADIANCE_BOOST_INCLUDE_DIR boost/context/fiber.hpp REQUIRED)
find_library(RADIANCE_BOOST_CONTEXT NAMES libboost_context.a boost_context REQUIRED)

# Each kernel is one source file, built here for the emulator and in cuda/ and hip/ for the GPUs.
file(GLOB kernel_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/kernels/*/*.cpp)
file(GLOB gpu_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/gpu/*.cpp)

# Apart from the kernels, since the GPU modules and the Python package use it too.
radiance_library(pages pages/*.cpp)
target_link_libraries(radiance_pages PUBLIC radiance::core PRIVATE ${CMAKE_DL_LIBS})

radiance_library(device *.cpp emulator/*.cpp kernels/*/*.cpp)
target_link_libraries(radiance_device PUBLIC radiance::pages PRIVATE ${RADIANCE_BOOST_CONTEXT} ${CMAKE_DL_LIBS})
target_include_directories(radiance_device SYSTEM PRIVATE ${RADIANCE_BOOST_INCLUDE_DIR})
# Kernels reinterpret memory as vectors, as GPU compilers allow.
target_compile_options(radiance_device PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-fno-strict-aliasing>)

# A GPU back end is a module that is loaded on demand, so that judging a file never pays for a GPU runtime.
function(radiance_gpu_backend name language)
  add_library(radiance_${name} MODULE ${kernel_sources} ${gpu_sources})
  set_source_files_properties(${kernel_sources} ${gpu_sources} PROPERTIES LANGUAGE ${language})
  set_target_properties(radiance_${name} PROPERTIES ${language}_STANDARD 20 ${language}_VISIBILITY_PRESET hidden)
  target_link_libraries(radiance_${name} PRIVATE radiance::pages)
  add_dependencies(radiance_device_backends radiance_${name})
endfunction()

add_custom_target(radiance_device_backends)
if(RADIANCE_HAS_CUDA)
  add_subdirectory(cuda)
endif()
if(RADIANCE_HAS_HIP)
  add_subdirectory(hip)
endif()
