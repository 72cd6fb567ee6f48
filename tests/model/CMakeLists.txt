turnout_test(model SOURCES model_test.cc ../kernels/sampler_test.cc DEPS turnout_model turnout_reference)
target_compile_definitions(model_test PRIVATE TURNOUT_SHAPES="${PROJECT_SOURCE_DIR}/tests/benchmarks/shapes")

add_executable(model_probe probe.cc)
target_link_libraries(model_probe PRIVATE turnout_device turnout_model)
turnout_pytest(families test_families.py)

add_executable(hub_probe hub_probe.cc)
target_link_libraries(hub_probe PRIVATE turnout_hub)
turnout_pytest(hub test_hub.py)

add_subdirectory(text)
