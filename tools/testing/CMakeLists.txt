# Header-only, so that the user's own GoogleTest is the one that is linked.
add_library(radiance_testing INTERFACE)
add_library(radiance::testing ALIAS radiance_testing)
set_target_properties(radiance_testing PROPERTIES EXPORT_NAME testing)
target_include_directories(radiance_testing INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(radiance_testing INTERFACE radiance::jobs radiance::device radiance::loader)
