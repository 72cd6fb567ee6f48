turnout_library(engine
    SOURCES engine.cc host_memory.cc sampling_rules.cc step_runner.cc
    DEPS turnout_model turnout_scheduler spdlog::spdlog)
