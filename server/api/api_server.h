// Serves an `Inference` over gRPC and the OpenAI HTTP API.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cluster/inference.h"

namespace turnout {

struct ApiOptions {
  std::string host = "127.0.0.1";
  // With port 0 the system picks a free one.
  int http_port = 8000;
  int grpc_port = 50051;
  // Web pages that may call the HTTP API, such as "http://localhost:3000", or "*" for all.
  std::vector<std::string> cors_origins;
  // Longer than a proxy's, so that the proxy is the one to close an idle HTTP connection.
  int idle_timeout_seconds = 900;
};

class ApiServer {
 public:
  // Listens on both ports at once. `inference` need not be ready yet, and must outlive the server.
  static absl::StatusOr<std::unique_ptr<ApiServer>> Start(const ApiOptions& options, Inference& inference);
  // Gives replies that are being written a moment to finish, then closes every connection.
  ~ApiServer();

  // HOST:PORT, with the port that was bound.
  std::string http_address() const;
  std::string grpc_address() const;

 private:
  struct Parts;
  explicit ApiServer(std::unique_ptr<Parts> parts);

  std::unique_ptr<Parts> parts_;
};

}  // namespace turnout
