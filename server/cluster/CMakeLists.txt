turnout_library(workers
    SOURCES child_process.cc expert_runner.cc layout.cc remote_engine.cc remote_experts.cc roster.cc worker.cc
        worker_rpc.cc worker_wire.cc
    DEPS turnout_cpu turnout_engine turnout_worker_grpc)

find_package(OpenSSL REQUIRED)
turnout_library(coordinator SOURCES choice_writer.cc coordinator.cc reply_queue.cc request_rules.cc served_model.cc
    DEPS turnout_inference_proto turnout_model turnout_text absl::random_random nlohmann_json::nlohmann_json
        spdlog::spdlog OpenSSL::Crypto)
