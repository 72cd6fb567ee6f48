add_executable(reference_worker reference_worker.cc)
target_link_libraries(reference_worker PRIVATE turnout_test_layout)
turnout_test(workers SOURCES workers_test.cc DEPS turnout_test_layout)
target_compile_definitions(workers_test PRIVATE REFERENCE_WORKER="$<TARGET_FILE:reference_worker>")
add_dependencies(workers_test reference_worker)

turnout_library(scripted_backend SOURCES scripted_backend.cc DEPS turnout_coordinator)
