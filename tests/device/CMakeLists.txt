radiance_tests(device_tests *.cpp)
target_link_libraries(device_tests PRIVATE radiance::testing)
add_test(NAME Gpu.Decode.LateSlots COMMAND device_tests --gtest_filter=LateSlots.*)
set_tests_properties(Gpu.Decode.LateSlots PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "SKIPPED")

# The list of kernels comes from the program itself, each time ctest starts.
set(script ${CMAKE_CURRENT_BINARY_DIR}/kernel_tests.cmake)
file(GENERATE OUTPUT ${script} CONTENT "set(program [[$<TARGET_FILE:radiance-diff>]])
set(cmake [[${CMAKE_COMMAND}]])
include([[${CMAKE_CURRENT_SOURCE_DIR}/register.cmake]])
")
set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${script} ${CMAKE_CURRENT_SOURCE_DIR}/labels.cmake)
