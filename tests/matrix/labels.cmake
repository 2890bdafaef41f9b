# Read by ctest, once it has listed the tests.
list(FILTER matrix_tests_TESTS INCLUDE REGEX OnAGpu)
if(matrix_tests_TESTS)
  set_tests_properties(${matrix_tests_TESTS} PROPERTIES LABELS gpu)
endif()
