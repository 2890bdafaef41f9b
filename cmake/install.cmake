# What other projects get: the same targets and functions from an install and from FetchContent.

add_executable(radiance::diff ALIAS radiance-diff)
include(${CMAKE_CURRENT_LIST_DIR}/package/kernel-tests.cmake)

option(RADIANCE_INSTALL "Generate install rules" ${PROJECT_IS_TOP_LEVEL})
# The Python wheel has a layout of its own.
if(SKBUILD OR NOT RADIANCE_INSTALL)
  return()
endif()

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/radiance-oracle)

# Run paths are relative, so that the prefix can move. They also lead to the GPU modules and to glibc-hwcaps.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
# They are final from the build on: CMake would else pad them with an empty entry, which means the working directory.
set(final_run_path INSTALL_RPATH_USE_LINK_PATH ON BUILD_WITH_INSTALL_RPATH ON)
set_target_properties(radiance-diff PROPERTIES EXPORT_NAME diff INSTALL_RPATH "$ORIGIN/${bin_to_lib};$ORIGIN/../lib"
                      ${final_run_path})
set_target_properties(radiance_numerics PROPERTIES EXPORT_NAME numerics)

# Plug-ins and their tests need none of the libraries' dependencies, so they have an export set of their own.
install(TARGETS radiance-diff radiance_plugin EXPORT radiance-tools INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS radiance_core radiance_numerics radiance_reference radiance_fixtures radiance_pages radiance_device
                radiance_golden radiance_check radiance_jobs radiance_loader radiance_testing
        EXPORT radiance-libraries INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
foreach(exports tools libraries)
  install(EXPORT radiance-${exports} NAMESPACE radiance:: DESTINATION ${package_dir})
endforeach()

foreach(level IN LISTS RADIANCE_VECTOR_LEVELS)
  install(TARGETS radiance_numerics_${level} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/glibc-hwcaps/${level})
endforeach()
foreach(module radiance_cuda radiance_hip radiance_selftest_cuda)
  if(TARGET ${module})
    set_target_properties(${module} PROPERTIES ${final_run_path})
    install(TARGETS ${module} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
  endif()
endforeach()

foreach(part core reference fixtures device golden check tools/jobs tools/plugin tools/testing)
  install(DIRECTORY ${part}/include/ TYPE INCLUDE)
endforeach()

write_basic_package_version_file(radiance-oracle-config-version.cmake COMPATIBILITY SameMinorVersion)
install(DIRECTORY cmake/package/ DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/radiance-oracle-config-version.cmake DESTINATION ${package_dir})
