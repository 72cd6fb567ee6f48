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
  std::clock_t start = std::clock();
  for (auto next = std::chrono::steady_clock::now();; next += std::chrono::milliseconds(step_ms)) {
    std::fflush(stdout);
    std::this_thread::sleep_until(next);
    const int stepped = backend.Step();
    tokens += stepped;
    if (stepped > 0) continue;
    const double microseconds = 1e6 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
    if (tokens > 0) absl::PrintF("%d tokens, %.1f µs of CPU each\n", tokens, microseconds / tokens);
    tokens = 0;
    start = std::clock();
  }
}
