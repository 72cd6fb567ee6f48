turnout_library(bench SOURCES bench.cc grpc_client.cc http_client.cc
    DEPS turnout_inference_grpc CURL::libcurl nlohmann_json::nlohmann_json)
