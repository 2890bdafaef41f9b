option(RADIANCE_PYTHON "Build the Python module. pip turns this on" OFF)
if(NOT RADIANCE_PYTHON)
  return()
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(radiance_python STABLE_ABI NB_SUPPRESS_WARNINGS module.cpp python_device.cpp rehearsal.cpp
                    session.cpp)
target_link_libraries(radiance_python PRIVATE radiance::check radiance::golden radiance::pages)
target_link_options(radiance_python PRIVATE LINKER:--exclude-libs,ALL)
target_compile_definitions(radiance_python PRIVATE RADIANCE_VERSION="${PROJECT_VERSION}")
set_target_properties(radiance_python PROPERTIES OUTPUT_NAME _native INSTALL_RPATH $ORIGIN/lib)
radiance_compile_options(radiance_python)
add_dependencies(radiance_python radiance-diff)

# The package holds bin/ and lib/ side by side, as the build folder does.
set_property(TARGET radiance-diff APPEND PROPERTY INSTALL_RPATH $ORIGIN/../lib)
function(radiance_python_install folder)
  install(TARGETS ${ARGN} DESTINATION radiance_oracle/${folder} COMPONENT python EXCLUDE_FROM_ALL)
endfunction()

radiance_python_install(. radiance_python)
radiance_python_install(bin radiance-diff)
radiance_python_install(lib radiance_numerics)
get_directory_property(levels DIRECTORY ${PROJECT_SOURCE_DIR}/reference DEFINITION RADIANCE_VECTOR_LEVELS)
foreach(level IN LISTS levels)
  radiance_python_install(lib/glibc-hwcaps/${level} radiance_numerics_${level})
endforeach()
get_target_property(backends radiance_device_backends MANUALLY_ADDED_DEPENDENCIES)
if(backends)
  radiance_python_install(lib ${backends})
endif()
