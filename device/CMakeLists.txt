# Each kernel is one source file, built here for the emulator and in cuda/ and hip/ for the GPUs.
file(GLOB module_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/kernels/*/*.cpp)
set_source_files_properties(${module_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
list(APPEND module_sources ${CMAKE_CURRENT_SOURCE_DIR}/gpu/module/module.cpp)

# Pages and copies are apart from the kernels, since the Python package uses them too.
radiance_library(pages pages/*.cpp)
target_link_libraries(radiance_pages PUBLIC radiance::core PRIVATE ${CMAKE_DL_LIBS})

radiance_library(device *.cpp emulator/*.cpp gpu/*.cpp kernels/*/*.cpp)
target_link_libraries(radiance_device PUBLIC radiance::pages PRIVATE ${RADIANCE_BOOST_CONTEXT} ${CMAKE_DL_LIBS})
target_include_directories(radiance_device SYSTEM PRIVATE ${Boost_INCLUDE_DIRS})
# Kernels reinterpret memory as vectors, as nvcc allows.
target_compile_options(radiance_device PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-fno-strict-aliasing>)

# A GPU's kernels are a module that is loaded on demand, so that judging a file never pays for a GPU runtime.
function(radiance_gpu_backend name language)
  add_library(radiance_${name} MODULE ${module_sources})
  set_source_files_properties(${module_sources} PROPERTIES LANGUAGE ${language})
  list(JOIN CMAKE_${language}_ARCHITECTURES " " targets)
  target_compile_definitions(radiance_${name} PRIVATE RADIANCE_GPU_TARGETS="${targets}")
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
