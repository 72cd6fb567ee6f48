turnout_library(model
    SOURCES config.cc families.cc forward.cc model.cc options.cc rope.cc safetensors.cc settings.cc
        tensor_map.cc weight_source.cc
    DEPS absl::cleanup nlohmann_json::nlohmann_json)

find_package(CURL REQUIRED GLOBAL)
find_package(OpenSSL REQUIRED GLOBAL)
turnout_library(hub SOURCES download.cc hub.cc DEPS turnout_model CURL::libcurl OpenSSL::Crypto)

add_subdirectory(text)
