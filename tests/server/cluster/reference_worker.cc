// A stand-in for the turnout program, on the reference back end:
//   reference_worker --join HOST:PORT --role ROLE    is a worker.
//   reference_worker FOLDER                          launches workers, prints their pids and kills itself.
#include <csignal>
#include <cstdlib>
#include <iostream>

#include "tests/server/engine/test_layout.h"

int main(int argc, char** argv) {
  if (argc == 5) {
    const char* secret = std::getenv(turnout::kClusterSecretVariable);
    const turnout::WorkerOptions options{
        .join = argv[2], .role = argv[4], .secret = secret != nullptr ? secret : ""};
    return turnout::RunWorker(options, turnout::MakeReference).ok() ? 0 : 1;
  }
  const auto layout = turnout::StartLayout({.folder = argv[1],
                                            .model = {.context = 64, .synthetic_weights = true},
                                            .engine = {.kv_tokens = 64},
                                            .expert_workers = 2,
                                            .worker_command = {argv[0]}},
                                           turnout::MakeReference);
  for (const turnout::WorkerInfo& worker : layout.value()->Workers()) {
    std::cout << worker.pid << '\n' << std::flush;
    kill(static_cast<pid_t>(worker.pid), SIGSTOP);  // So that it cannot leave of its own accord.
  }
  raise(SIGKILL);
}
