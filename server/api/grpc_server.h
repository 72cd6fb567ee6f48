// Serves an `Inference` over gRPC, with the standard health and reflection services.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/api/work_queue.h"
#include "server/cluster/inference.h"

namespace turnout {

class GrpcServer {
 public:
  // `address` is HOST:PORT. `inference` and `work` must outlive the server.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const std::string& address, Inference& inference,
                                                           WorkQueue& work);
  // Gives calls in progress a moment, then cancels them.
  virtual ~GrpcServer() = default;

  virtual int port() const = 0;
};

}  // namespace turnout
