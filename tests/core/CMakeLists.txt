radiance_tests(core_tests *.cpp)
