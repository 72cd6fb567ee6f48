add_executable(generate_example "${PROJECT_SOURCE_DIR}/docs/examples/generate.cc")
target_link_libraries(generate_example PRIVATE turnout_inference_grpc)

turnout_pytest(clients .)
