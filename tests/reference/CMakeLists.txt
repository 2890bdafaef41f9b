radiance_tests(reference_tests *.cpp)
