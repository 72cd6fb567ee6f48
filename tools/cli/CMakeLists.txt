turnout_library(device SOURCES device.cc DEPS turnout_check turnout_cpu $<TARGET_NAME_IF_EXISTS:turnout_cuda>)

find_package(CLI11 CONFIG REQUIRED)
add_executable(turnout chat.cc main.cc serve.cc)
target_link_libraries(turnout PRIVATE turnout_api turnout_bench turnout_coordinator turnout_device turnout_hub
    turnout_workers CLI11::CLI11 spdlog::spdlog)
# Flags are parsed once, so optimising CLI11 would only slow the build.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0
    COMPILE_DEFINITIONS TURNOUT_VERSION="${PROJECT_VERSION}")
