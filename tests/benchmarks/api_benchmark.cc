// Measures the CPU time that the API takes for each streamed token. It serves a scripted model that gives
// every stream a token at each step, and reports whenever its streams have ended. Drive it with `turnout
// bench`.
#include <chrono>
#include <cstdio>
#include <ctime>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "server/api/api_server.h"
#include "server/cluster/coordinator.h"
#include "tests/server/cluster/scripted_backend.h"

namespace {

double CpuMicroseconds(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

}  // namespace

int main(int argc, char** argv) {
  int step_ms = 0;
  if (argc != 2 || !absl::SimpleAtoi(argv[1], &step_ms)) {
    absl::FPrintF(stderr, "Usage: api_benchmark MILLISECONDS_PER_STEP\n");
    return 2;
  }
  turnout::ScriptedBackend backend(/*context_tokens=*/8192, /*max_requests=*/4096);
  const auto coordinator = turnout::Coordinator::Create({});
  const auto server = turnout::ApiServer::Start({.http_port = 0, .grpc_port = 0}, *coordinator).value();
  coordinator->Serve(turnout::ByteModel(), backend);
  absl::PrintF("http://%s grpc://%s\n", server->http_address(), server->grpc_address());

  int64_t tokens = 0;
  double start_us = CpuMicroseconds(CLOCK_PROCESS_CPUTIME_ID);
  for (auto next = std::chrono::steady_clock::now();; next += std::chrono::milliseconds(step_ms)) {
    std::fflush(stdout);
    // The sleep stands for the model's work, so its cost is not the API's.
    const double before_sleep_us = CpuMicroseconds(CLOCK_THREAD_CPUTIME_ID);
    std::this_thread::sleep_until(next);
    start_us += CpuMicroseconds(CLOCK_THREAD_CPUTIME_ID) - before_sleep_us;

    const int stepped = backend.Step();
    tokens += stepped;
    if (stepped > 0) continue;
    const double now_us = CpuMicroseconds(CLOCK_PROCESS_CPUTIME_ID);
    if (tokens > 0) absl::PrintF("%d tokens, %.1f µs of CPU each\n", tokens, (now_us - start_us) / tokens);
    tokens = 0;
    start_us = now_us;
  }
}
