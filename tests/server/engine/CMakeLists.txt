turnout_library(test_layout SOURCES test_layout.cc DEPS turnout_workers turnout_reference GTest::gtest)

# An object library, so that the linker keeps tests that nothing names.
add_library(turnout_same_answer OBJECT same_answer.cc)
target_link_libraries(turnout_same_answer PUBLIC turnout_test_layout)
target_compile_options(turnout_test_layout PRIVATE -O0)
target_compile_options(turnout_same_answer PRIVATE -O0)

turnout_test(engine SOURCES engine_test.cc DEPS turnout_cpu turnout_same_answer)

add_executable(step_overhead step_overhead.cc)
target_link_libraries(step_overhead PRIVATE turnout_test_layout)
