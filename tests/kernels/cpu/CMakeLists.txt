turnout_test(cpu
    SOURCES cpu_backend_test.cc packed_matrix_test.cc thread_pool_test.cc
    DEPS turnout_check turnout_cpu turnout_model)
# So that the tests see the instruction sets that the library is built for.
target_compile_definitions(cpu_test PRIVATE "$<TARGET_PROPERTY:turnout_cpu,COMPILE_DEFINITIONS>")
