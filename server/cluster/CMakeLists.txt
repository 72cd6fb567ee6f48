turnout_library(workers
    SOURCES child_process.cc expert_runner.cc layout.cc remote_engine.cc remote_experts.cc roster.cc worker.cc
        worker_rpc.cc worker_wire.cc
    DEPS turnout_engine turnout_worker_grpc)
