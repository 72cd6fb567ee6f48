#include "server/cluster/worker_rpc.h"

#include <arpa/inet.h>

#include <chrono>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "spdlog/spdlog.h"
#include "turnout/worker.grpc.pb.h"

namespace turnout {
namespace {

constexpr char kSecretKey[] = "turnout-secret-bin";
constexpr auto kConnectTimeout = std::chrono::seconds(20);

// Pings find a link that was cut, which heartbeats to the coordinator cannot. Launched workers would be lost
// for good after a long pause in a debugger, so loopback, which cannot be cut, goes without.
constexpr std::pair<const char*, int> kKeepAlive[] = {{GRPC_ARG_KEEPALIVE_TIME_MS, 10'000},
                                                      {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000},
                                                      {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0}};

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

std::string HostOf(const std::string& address) { return address.substr(0, address.rfind(':')); }

absl::Status CheckAddress(const std::string& address) {
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon != std::string::npos && absl::SimpleAtoi(address.substr(colon + 1), &port) &&
      port <= UINT16_MAX) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("\"", address, "\" is not of the form HOST:PORT"));
}

absl::Status CheckSecret(const grpc::ServerContext& context, std::string_view secret) {
  if (secret.empty()) return absl::OkStatus();
  const auto found = context.client_metadata().find(kSecretKey);
  if (found != context.client_metadata().end() && found->second.size() == secret.size()) {
    // The time taken must not tell how much of a guess was right.
    int difference = 0;
    for (size_t i = 0; i < secret.size(); ++i) difference |= secret[i] ^ found->second.data()[i];
    if (difference == 0) return absl::OkStatus();
  }
  return absl::UnauthenticatedError("the cluster secret is missing or wrong: check TURNOUT_CLUSTER_SECRET");
}

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  if (!IsLoopback(address)) {
    for (const auto& [key, value] : kKeepAlive) arguments.SetInt(key, value);
  }
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

class GrpcPort final : public WorkerPort {
 public:
  static absl::StatusOr<std::unique_ptr<WorkerPort>> Open(const std::string& address,
                                                          const std::string& secret,
                                                          std::unique_ptr<grpc::Service> service) {
    RETURN_IF_ERROR(CheckAddress(address));
    if (secret.empty() && !IsLoopback(address)) {
      return absl::FailedPreconditionError(absl::StrCat(
          "a worker port on ", address, " is beyond loopback, so TURNOUT_CLUSTER_SECRET must be set"));
    }
    grpc::ServerBuilder builder;
    builder.SetMaxReceiveMessageSize(-1);
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    if (!IsLoopback(address)) {
      for (const auto& [key, value] : kKeepAlive) builder.AddChannelArgument(key, value);
    }
    int port = 0;
    builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
    builder.RegisterService(service.get());
    auto result = std::make_unique<GrpcPort>();
    result->service_ = std::move(service);
    result->server_ = builder.BuildAndStart();
    if (result->server_ == nullptr) {
      return absl::UnavailableError(
          absl::StrCat("cannot listen on ", address, ": the port is taken or the host is not this machine"));
    }
    result->address_ = absl::StrCat(HostOf(address), ":", port);
    return result;
  }

  ~GrpcPort() override {
    if (server_ != nullptr) server_->Shutdown(std::chrono::system_clock::now());
  }

  std::string address() const override { return address_; }

 private:
  std::unique_ptr<grpc::Service> service_;
  std::unique_ptr<grpc::Server> server_;
  std::string address_;
};

using JoinCall = grpc::ServerReaderWriter<worker::CoordinatorMessage, worker::WorkerMessage>;

class GrpcWorkerStream final : public WorkerStream {
 public:
  GrpcWorkerStream(grpc::ServerContext& context, JoinCall& call) : context_(context), call_(call) {}

  bool Read(worker::WorkerMessage& message) override { return call_.Read(&message); }
  bool Write(const worker::CoordinatorMessage& message) override { return call_.Write(message); }
  void Cancel() override { context_.TryCancel(); }

 private:
  grpc::ServerContext& context_;
  JoinCall& call_;
};

class ClusterService final : public worker::Cluster::Service {
 public:
  ClusterService(std::string secret, std::function<absl::Status(WorkerStream&)> on_join)
      : secret_(std::move(secret)), on_join_(std::move(on_join)) {}

  grpc::Status Join(grpc::ServerContext* context, JoinCall* call) override {
    if (const absl::Status status = CheckSecret(*context, secret_); !status.ok()) return ToGrpc(status);
    GrpcWorkerStream stream(*context, *call);
    return ToGrpc(on_join_(stream));
  }

 private:
  std::string secret_;
  std::function<absl::Status(WorkerStream&)> on_join_;
};

class GrpcCoordinatorStream final : public CoordinatorStream {
 public:
  GrpcCoordinatorStream(const std::shared_ptr<grpc::Channel>& channel, const std::string& secret)
      : stub_(worker::Cluster::NewStub(channel)) {
    context_.set_wait_for_ready(true);
    context_.AddMetadata(kSecretKey, secret);
    call_ = stub_->Join(&context_);
  }

  bool Read(worker::CoordinatorMessage& message) override { return call_->Read(&message); }
  bool Write(const worker::WorkerMessage& message) override { return call_->Write(message); }
  void Cancel() override { context_.TryCancel(); }
  absl::Status Finish() override { return FromGrpc(call_->Finish()); }

 private:
  std::unique_ptr<worker::Cluster::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<worker::WorkerMessage, worker::CoordinatorMessage>> call_;
};

class ExpertService final : public worker::ExpertHost::Service {
 public:
  ExpertService(std::string secret, std::function<absl::StatusOr<std::string>(const ExpertBatch&)> run)
      : secret_(std::move(secret)), run_(std::move(run)) {}

  grpc::Status Run(grpc::ServerContext* context,
                   grpc::ServerReaderWriter<worker::ExpertOutputs, worker::ExpertRows>* call) override {
    if (const absl::Status status = CheckSecret(*context, secret_); !status.ok()) return ToGrpc(status);
    for (worker::ExpertRows request; call->Read(&request);) {
      absl::StatusOr<std::string> outputs = run_({.layer = request.layer(),
                                                  .picks = {request.picks().begin(), request.picks().end()},
                                                  .rows = std::move(*request.mutable_rows())});
      if (!outputs.ok()) return ToGrpc(outputs.status());
      worker::ExpertOutputs reply;
      reply.set_outputs(*std::move(outputs));
      if (!call->Write(reply)) break;
    }
    return grpc::Status::OK;
  }

 private:
  std::string secret_;
  std::function<absl::StatusOr<std::string>(const ExpertBatch&)> run_;
};

class GrpcExpertLink final : public ExpertLink {
 public:
  GrpcExpertLink(const std::shared_ptr<grpc::Channel>& channel, std::string address,
                 const std::string& secret)
      : address_(std::move(address)), stub_(worker::ExpertHost::NewStub(channel)) {
    context_.AddMetadata(kSecretKey, secret);
    call_ = stub_->Run(&context_);
  }

  absl::Status Send(ExpertBatch batch) override {
    RETURN_IF_ERROR(failure_);
    worker::ExpertRows request;
    request.set_layer(batch.layer);
    request.mutable_picks()->Add(batch.picks.begin(), batch.picks.end());
    request.set_rows(std::move(batch.rows));
    return call_->Write(request) ? absl::OkStatus() : Fail();
  }

  absl::StatusOr<std::string> Receive() override {
    RETURN_IF_ERROR(failure_);
    worker::ExpertOutputs reply;
    if (!call_->Read(&reply)) return Fail();
    return std::move(*reply.mutable_outputs());
  }

  void Abort() override { context_.TryCancel(); }

 private:
  absl::Status Fail() {
    // The call's status comes only after every reply has been read.
    for (worker::ExpertOutputs unread; call_->Read(&unread);) {
    }
    failure_ = absl::UnavailableError(
        absl::StrCat("lost the expert worker at ", address_, ": ", call_->Finish().error_message()));
    return failure_;
  }

  std::string address_;
  std::unique_ptr<worker::ExpertHost::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<worker::ExpertRows, worker::ExpertOutputs>> call_;
  absl::Status failure_;
};

}  // namespace

bool IsLoopback(const std::string& address) {
  const std::string host = HostOf(address);
  in_addr ipv4{};
  if (inet_pton(AF_INET, host.c_str(), &ipv4) == 1) return ntohl(ipv4.s_addr) >> 24 == IN_LOOPBACKNET;
  return host == "localhost" || host == "[::1]";
}

absl::StatusOr<std::unique_ptr<WorkerPort>> ListenForWorkers(
    const std::string& address, const std::string& secret,
    std::function<absl::Status(WorkerStream&)> on_join) {
  return GrpcPort::Open(address, secret, std::make_unique<ClusterService>(secret, std::move(on_join)));
}

absl::StatusOr<std::unique_ptr<WorkerPort>> ListenForRows(
    const std::string& address, const std::string& secret,
    std::function<absl::StatusOr<std::string>(const ExpertBatch&)> run) {
  return GrpcPort::Open(address, secret, std::make_unique<ExpertService>(secret, std::move(run)));
}

absl::StatusOr<std::unique_ptr<CoordinatorStream>> JoinCluster(const std::string& address,
                                                               const std::string& secret) {
  RETURN_IF_ERROR(CheckAddress(address));
  const std::shared_ptr<grpc::Channel> channel = OpenChannel(address);
  if (!channel->WaitForConnected(std::chrono::system_clock::now() + std::chrono::seconds(2))) {
    spdlog::info("Waiting for the coordinator at {}", address);
  }
  return std::make_unique<GrpcCoordinatorStream>(channel, secret);
}

absl::StatusOr<std::unique_ptr<ExpertLink>> ConnectToExperts(const std::string& address,
                                                             const std::string& secret) {
  const std::shared_ptr<grpc::Channel> channel = OpenChannel(address);
  if (!channel->WaitForConnected(std::chrono::system_clock::now() + kConnectTimeout)) {
    return absl::UnavailableError(absl::StrCat("cannot reach the expert worker at ", address));
  }
  return std::make_unique<GrpcExpertLink>(channel, address, secret);
}

}  // namespace turnout
