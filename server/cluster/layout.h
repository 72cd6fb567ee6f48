// Brings up the workers of a layout, in this process or in others, and runs a worker process.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "model/options.h"
#include "server/engine/engine_options.h"
#include "server/engine/token_backend.h"

namespace turnout {

// `device` is as the user gave it. With 0 `threads`, the back end uses every core.
using BackendFactory =
    std::function<absl::StatusOr<std::unique_ptr<Backend>>(const std::string& device, int threads)>;

// The variable in which a worker that StartLayout launches finds WorkerOptions::secret.
inline constexpr char kClusterSecretVariable[] = "TURNOUT_CLUSTER_SECRET";

struct LayoutOptions {
  std::filesystem::path folder;  // With the weights in it.
  ModelOptions model;            // Of the whole model.
  EngineOptions engine;
  std::string device = "auto";
  int threads = 0;         // For each worker; 0 shares out the cores.
  int expert_workers = 0;  // With none, everything runs in this process and the fields below are not used.
  // A program's path and first arguments, such as {"/usr/bin/turnout", "worker"}. Each worker is launched
  // with
  // "--join HOST:PORT --role ROLE" added. If it is empty, someone else launches the workers.
  std::vector<std::string> worker_command;
  std::string listen = "127.0.0.1:0";  // Where workers join; port 0 takes any free one.
  std::string secret;                  // Needed beyond loopback. Launched workers get a random one otherwise.
};

// Returns once every worker has loaded its weights, or with the first one's error. The workers stop when the
// result is destroyed, and those that were launched also when this process dies.
absl::StatusOr<std::unique_ptr<TokenBackend>> StartLayout(const LayoutOptions& options,
                                                          const BackendFactory& make_backend);

struct WorkerOptions {
  std::string join;    // The coordinator's HOST:PORT.
  std::string role;    // "attention" or "expert"; empty takes any vacancy.
  std::string device;  // If empty or 0, this and the next two come from the coordinator.
  int threads = 0;
  std::filesystem::path folder;
  std::string advertise = "127.0.0.1:0";  // Where an expert worker listens, and attention workers find it.
  std::string secret;
};

// Waits for the coordinator, loads what it assigns, and serves until it goes away.
absl::Status RunWorker(const WorkerOptions& options, const BackendFactory& make_backend);

}  // namespace turnout
