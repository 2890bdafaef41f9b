if(NOT RADIANCE_PYTHON)
  return()
endif()

execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS extension/*.cpp)
nanobind_add_module(radiance_python STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(radiance_python PRIVATE radiance::jobs radiance::loader radiance::pages)
# A process keeps the first libstdc++ that it loads. A RUNPATH would hide the interpreter's own search path, so a conda
# Python would get the system's, which is too old for its other packages. An RPATH does not. The module brings its own
# copy, in case the interpreter's is older than the compiler's.
target_link_options(radiance_python PRIVATE LINKER:--exclude-libs,ALL LINKER:--disable-new-dtags -static-libstdc++)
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
foreach(level IN LISTS RADIANCE_VECTOR_LEVELS)
  radiance_python_install(lib/glibc-hwcaps/${level} radiance_numerics_${level})
endforeach()
get_target_property(backends radiance_device_backends MANUALLY_ADDED_DEPENDENCIES)
if(backends)
  radiance_python_install(lib ${backends})
endif()
