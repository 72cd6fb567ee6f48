turnout_library(api
    SOURCES api_server.cc gateway.cc grpc_server.cc http_server.cc json_fields.cc openai_reply.cc openai_request.cc
        work_queue.cc
    DEPS turnout_inference_grpc turnout_health_grpc turnout_text gRPC::grpc++_reflection absl::random_random
        spdlog::spdlog)
