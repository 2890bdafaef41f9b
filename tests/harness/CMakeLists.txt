radiance_tests(harness_tests *.cpp)
