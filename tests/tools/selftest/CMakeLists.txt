radiance_tests(selftest_tests *.cpp)
target_link_libraries(selftest_tests PRIVATE radiance::selftest nlohmann_json::nlohmann_json)
target_include_directories(selftest_tests PRIVATE ${PROJECT_SOURCE_DIR}/tools/selftest)
