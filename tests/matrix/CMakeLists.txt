radiance_tests(matrix_tests *.cpp)
