# The list of kernels comes from the program itself, each time ctest starts.
set(script ${CMAKE_CURRENT_BINARY_DIR}/kernel_tests.cmake)
file(GENERATE OUTPUT ${script} CONTENT "set(program [[$<TARGET_FILE:radiance-diff>]])
set(cmake [[${CMAKE_COMMAND}]])
include([[${CMAKE_CURRENT_SOURCE_DIR}/register.cmake]])
")
set_property(DIRECTORY PROPERTY TEST_INCLUDE_FILES ${script})
