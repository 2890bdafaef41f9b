radiance_tests(decode_tests *.cpp)
target_link_libraries(decode_tests PRIVATE radiance::testing)

add_test(NAME Gpu.Decode.LateSlots COMMAND decode_tests --gtest_filter=LateSlots.*)
set_tests_properties(Gpu.Decode.LateSlots PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION "SKIPPED")
