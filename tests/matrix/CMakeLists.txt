radiance_tests(matrix_tests *.cpp)
target_link_libraries(matrix_tests PRIVATE radiance::testing)
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_SOURCE_DIR}/labels.cmake)
