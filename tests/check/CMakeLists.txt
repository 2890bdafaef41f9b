radiance_tests(check_tests *.cpp)
