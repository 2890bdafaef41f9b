radiance_tests(reports_tests *.cpp)
