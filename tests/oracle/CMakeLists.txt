radiance_tests(oracle_tests *.cpp)
