# All that a plug-in needs: two headers, and nothing to link.
add_library(radiance_plugin INTERFACE)
add_library(radiance::plugin ALIAS radiance_plugin)
set_target_properties(radiance_plugin PROPERTIES EXPORT_NAME plugin)
target_include_directories(radiance_plugin INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_definitions(radiance_plugin INTERFACE RADIANCE_ORACLE_VERSION="${PROJECT_VERSION}")

radiance_library(loader *.cpp)
target_link_libraries(radiance_loader PUBLIC radiance::check radiance::device PRIVATE radiance::plugin ${CMAKE_DL_LIBS})
