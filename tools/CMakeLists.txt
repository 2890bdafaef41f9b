file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(radiance-diff ${cli_sources})
target_link_libraries(radiance-diff PRIVATE radiance::check radiance::device radiance::golden radiance::loader CLI11::CLI11
                      fmt::fmt OpenMP::OpenMP_CXX)
set_source_files_properties(cli/main.cpp cli/doctor.cpp PROPERTIES COMPILE_OPTIONS -O0
                            COMPILE_DEFINITIONS RADIANCE_VERSION="${PROJECT_VERSION}")
radiance_unite(radiance-diff)
radiance_compile_options(radiance-diff)
add_dependencies(radiance-diff radiance_device_backends)

file(GLOB parts CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(part IN LISTS parts)
  cmake_path(GET part PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
