// What the load test needs of a protocol.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tools/bench/bench.h"

namespace turnout::bench {

using Clock = std::chrono::steady_clock;

// What was seen of one request.
struct Trace {
  Clock::time_point sent;
  std::vector<Clock::time_point> pieces;  // When each piece of output arrived.
  int64_t output_tokens = 0;              // By the server's count, if it gave one.
  absl::Status status;
};

struct ServedModel {
  std::string name;
  int vocab_size = 0;  // 0 if the server does not say.
};

// Runs any number of streams on the calling thread.
class Client {
 public:
  virtual ~Client() = default;

  // Finds the model that later requests ask for.
  virtual absl::StatusOr<ServedModel> Connect() = 0;
  virtual void Start(const std::vector<int32_t>& prompt) = 0;
  // Serves all started requests until one of them ends.
  virtual Trace WaitForOne() = 0;
};

// `options` must outlive the client.
std::unique_ptr<Client> NewHttpClient(const BenchOptions& options, const nlohmann::json& extra_body);
absl::StatusOr<std::unique_ptr<Client>> NewGrpcClient(const BenchOptions& options,
                                                      const nlohmann::json& extra_body);

}  // namespace turnout::bench
