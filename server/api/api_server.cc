#include "server/api/api_server.h"

#include <sys/resource.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/api/gateway.h"
#include "server/api/grpc_server.h"
#include "server/api/http_server.h"
#include "server/api/work_queue.h"

namespace turnout {
namespace {

// The usual soft limit of 1,024 files is less than one client's pool of connections.
void RaiseOpenFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

struct ApiServer::Parts {
  WorkQueue work;
  std::unique_ptr<HttpServer> http;
  std::unique_ptr<GrpcServer> grpc;
};

absl::StatusOr<std::unique_ptr<ApiServer>> ApiServer::Start(const ApiOptions& options, Inference& inference) {
  RaiseOpenFileLimit();
  const int cores = static_cast<int>(std::thread::hardware_concurrency());
  // Even on two cores, a few long prompts should not hold up the short ones behind them.
  std::unique_ptr<Parts> parts(new Parts{.work = WorkQueue(std::clamp(cores / 2, 4, 16))});
  ASSIGN_OR_RETURN(parts->http,
                   HttpServer::Start({.host = options.host,
                                      .port = options.http_port,
                                      .threads = std::clamp(cores / 4, 1, 4),
                                      .max_body_bytes = kMaxRequestBytes,
                                      .idle_timeout = std::chrono::seconds(options.idle_timeout_seconds),
                                      .healthy = [&inference] { return inference.Readiness().ok(); }},
                                     MakeGateway(inference, parts->work, options.cors_origins)));
  // gRPC does not say why it cannot listen.
  RETURN_IF_ERROR(CheckCanListen(options.host, options.grpc_port));
  ASSIGN_OR_RETURN(parts->grpc, GrpcServer::Start(absl::StrCat(parts->http->host(), ":", options.grpc_port),
                                                  inference, parts->work));
  return std::unique_ptr<ApiServer>(new ApiServer(std::move(parts)));
}

ApiServer::ApiServer(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

ApiServer::~ApiServer() = default;

std::string ApiServer::http_address() const {
  return absl::StrCat(parts_->http->host(), ":", parts_->http->port());
}

std::string ApiServer::grpc_address() const {
  return absl::StrCat(parts_->http->host(), ":", parts_->grpc->port());
}

}  // namespace turnout
