# Read by ctest, once it has listed the tests.
list(FILTER device_tests_TESTS INCLUDE REGEX OnAGpu)
if(device_tests_TESTS)
  set_tests_properties(${device_tests_TESTS} PROPERTIES LABELS gpu)
endif()
