turnout_library(model
    SOURCES config.cc families.cc forward.cc model.cc options.cc rope.cc safetensors.cc settings.cc
        tensor_map.cc weight_source.cc
    DEPS absl::cleanup nlohmann_json::nlohmann_json)

add_subdirectory(text)
