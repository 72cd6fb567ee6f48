add_executable(model_probe probe.cc)
target_link_libraries(model_probe PRIVATE turnout_device turnout_model)

add_subdirectory(text)
