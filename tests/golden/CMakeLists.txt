radiance_tests(golden_tests *.cpp)
target_compile_definitions(golden_tests PRIVATE PLUGIN_DIR="$<TARGET_FILE_DIR:plugin_adapters>")
add_dependencies(golden_tests plugin_adapters)

# The folder is listed when the tests run, so a new fixture needs neither an edit nor a build.
add_test(NAME golden.verify COMMAND radiance-diff golden verify --dir ${PROJECT_SOURCE_DIR}/golden/data)
add_test(NAME golden.replay COMMAND radiance-diff replay --backend emulator ${PROJECT_SOURCE_DIR}/golden/data)
set_tests_properties(golden.verify golden.replay PROPERTIES LABELS golden)
