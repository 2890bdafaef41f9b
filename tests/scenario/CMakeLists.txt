radiance_tests(scenario_tests *.cpp)
