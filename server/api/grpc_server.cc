#include "server/api/grpc_server.h"

#include <grpcpp/alarm.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "grpc/health/v1/health.grpc.pb.h"
#include "turnout/v1/inference.grpc.pb.h"

namespace turnout {
namespace {

namespace health = grpc::health::v1;
using Context = grpc::CallbackServerContext;

constexpr auto kClosingTime = std::chrono::seconds(2);
constexpr auto kHealthWatchPeriod = std::chrono::milliseconds(250);
// Clients refuse a status whose message passes their limit on metadata, 8 KiB by default, once it is escaped.
constexpr size_t kMaxStatusMessageBytes = 2048;

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxStatusMessageBytes))};
}

std::string_view Authorization(const Context& context) {
  const auto found = context.client_metadata().find("authorization");
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

// What the two kinds of generating call share. It deletes itself when gRPC is done with it.
template <typename Reactor>
class GeneratingCall : public Reactor {
 public:
  void Start(Inference& inference, WorkQueue& work, const Context& context,
             const v1::GenerateRequest& request, Inference::Delivery delivery) {
    const absl::Status admitted =
        work.Admit(request.ByteSizeLong(), [this, &inference, &context, &request, delivery] {
          if (context.IsCancelled()) return this->Finish(grpc::Status::CANCELLED);
          auto generation = inference.Generate(Authorization(context), request, delivery);
          if (!generation.ok()) return this->Finish(ToGrpc(generation.status()));
          Adopt(*std::move(generation));
          Read();
        });
    if (!admitted.ok()) this->Finish(ToGrpc(admitted));
  }

  void OnCancel() override {
    std::shared_ptr<Generation> generation;
    {
      absl::MutexLock lock(mutex_);
      cancelled_ = true;
      generation = generation_;
    }
    if (generation) generation->Cancel();
  }

  void OnDone() override { delete this; }

 protected:
  virtual void OnUpdate(Generation::Update update) = 0;

  void Read() {
    // The copy outlasts this object, which is deleted as soon as the reader finishes the call.
    std::shared_ptr(generation_)->Read([this](Generation::Update update) { OnUpdate(std::move(update)); });
  }

 private:
  void Adopt(std::unique_ptr<Generation> generation) {
    absl::MutexLock lock(mutex_);
    generation_ = std::move(generation);
    if (cancelled_) generation_->Cancel();
  }

  absl::Mutex mutex_;  // Orders Adopt and OnCancel.
  bool cancelled_ = false;
  std::shared_ptr<Generation> generation_;
};

class WholeCall final : public GeneratingCall<grpc::ServerUnaryReactor> {
 public:
  WholeCall(WorkQueue& work, v1::GenerateResponse& response) : work_(work), response_(response) {}

 private:
  void OnUpdate(Generation::Update update) override {
    if (!update.status.ok()) return Finish(ToGrpc(update.status));
    response_ = std::move(update.responses.front());
    // Finish serialises the reply, which may be large.
    work_.Post([this] { Finish(grpc::Status::OK); });
  }

  WorkQueue& work_;
  v1::GenerateResponse& response_;
};

class StreamingCall final : public GeneratingCall<grpc::ServerWriteReactor<v1::GenerateResponse>> {
 private:
  void OnUpdate(Generation::Update update) override {
    update_ = std::move(update);
    written_ = 0;
    WriteNext();
  }

  void OnWriteDone(bool ok) override {
    if (!ok) return Finish(grpc::Status::CANCELLED);
    WriteNext();
  }

  void WriteNext() {
    if (written_ < update_.responses.size()) {
      StartWrite(&update_.responses[written_++]);
    } else if (update_.last) {
      Finish(ToGrpc(update_.status));
    } else {
      Read();
    }
  }

  Generation::Update update_;
  size_t written_ = 0;
};

class InferenceService final : public v1::Inference::CallbackService {
 public:
  InferenceService(Inference& inference, WorkQueue& work) : inference_(inference), work_(work) {}

  grpc::ServerUnaryReactor* Generate(Context* context, const v1::GenerateRequest* request,
                                     v1::GenerateResponse* response) override {
    auto* call = new WholeCall(work_, *response);
    call->Start(inference_, work_, *context, *request, Inference::Delivery::kWhole);
    return call;
  }

  grpc::ServerWriteReactor<v1::GenerateResponse>* GenerateStream(
      Context* context, const v1::GenerateRequest* request) override {
    auto* call = new StreamingCall();
    call->Start(inference_, work_, *context, *request, Inference::Delivery::kStreamed);
    return call;
  }

  grpc::ServerUnaryReactor* Tokenize(Context* context, const v1::TokenizeRequest* request,
                                     v1::TokenizeResponse* response) override {
    return Forward(&Inference::Tokenize, context, request, response);
  }

  grpc::ServerUnaryReactor* Detokenize(Context* context, const v1::DetokenizeRequest* request,
                                       v1::DetokenizeResponse* response) override {
    return Forward(&Inference::Detokenize, context, request, response);
  }

  grpc::ServerUnaryReactor* GetModel(Context* context, const v1::GetModelRequest* request,
                                     v1::Model* response) override {
    return Forward(&Inference::GetModel, context, request, response);
  }

  grpc::ServerUnaryReactor* GetCluster(Context* context, const v1::GetClusterRequest* request,
                                       v1::Cluster* response) override {
    return Forward(&Inference::GetCluster, context, request, response);
  }

 private:
  template <typename Method, typename Request, typename Response>
  grpc::ServerUnaryReactor* Forward(Method method, Context* context, const Request* request,
                                    Response* response) {
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    const absl::Status admitted = work_.Admit(request->ByteSizeLong(), [=, this] {
      absl::StatusOr<Response> result = (inference_.*method)(Authorization(*context), *request);
      const grpc::Status status = ToGrpc(result.status());
      if (result.ok()) *response = *std::move(result);
      reactor->Finish(status);
    });
    if (!admitted.ok()) reactor->Finish(ToGrpc(admitted));
    return reactor;
  }

  Inference& inference_;
  WorkQueue& work_;
};

using Health = health::HealthCheckResponse;

Health::ServingStatus HealthOf(const Inference& inference, std::string_view service) {
  if (!service.empty() && service != v1::Inference::service_full_name()) return Health::SERVICE_UNKNOWN;
  return inference.Readiness().ok() ? Health::SERVING : Health::NOT_SERVING;
}

// Reports the health at once, and then each change. It deletes itself when gRPC is done with it.
class HealthWatch final : public grpc::ServerWriteReactor<Health> {
 public:
  HealthWatch(const Inference& inference, const Context& context, std::string service)
      : inference_(inference), context_(context), service_(std::move(service)) {
    Look();
  }

 private:
  void Look() {
    if (context_.IsCancelled()) return Finish(grpc::Status::CANCELLED);
    const Health::ServingStatus status = HealthOf(inference_, service_);
    if (status == reported_.status()) {
      // An alarm cannot be set again from its own callback.
      alarm_ = std::make_unique<grpc::Alarm>();
      alarm_->Set(std::chrono::system_clock::now() + kHealthWatchPeriod, [this](bool) { Look(); });
      return;
    }
    reported_.set_status(status);
    StartWrite(&reported_);
  }

  void OnWriteDone(bool ok) override { ok ? Look() : Finish(grpc::Status::CANCELLED); }
  void OnDone() override { delete this; }

  const Inference& inference_;
  const Context& context_;
  const std::string service_;
  Health reported_;
  std::unique_ptr<grpc::Alarm> alarm_;
};

// The library's own health service has to be told of each change, and reflection cannot describe it.
class HealthService final : public health::Health::CallbackService {
 public:
  explicit HealthService(const Inference& inference) : inference_(inference) {}

  grpc::ServerUnaryReactor* Check(Context* context, const health::HealthCheckRequest* request,
                                  Health* response) override {
    response->set_status(HealthOf(inference_, request->service()));
    const bool known = response->status() != Health::SERVICE_UNKNOWN;
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(known ? grpc::Status::OK : grpc::Status(grpc::StatusCode::NOT_FOUND, "Unknown service"));
    return reactor;
  }

  grpc::ServerWriteReactor<Health>* Watch(Context* context,
                                          const health::HealthCheckRequest* request) override {
    return new HealthWatch(inference_, *context, request->service());
  }

 private:
  const Inference& inference_;
};

class Server final : public GrpcServer {
 public:
  Server(Inference& inference, WorkQueue& work) : service_(inference, work), health_(inference) {}

  ~Server() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now() + kClosingTime);
  }

  absl::Status Open(const std::string& address) {
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port_);
    builder.RegisterService(&service_);
    builder.RegisterService(&health_);
    builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
    // By default a second server could share the port, and take half of the calls.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    // Clients may ping as they like, which by default would end a long silent call.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    // Our own pings find a client that vanished, so that its work stops.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 60'000);
    // By default gRPC starts to drop calls when a thousand arrive together. The coordinator bounds the queue.
    builder.AddChannelArgument(GRPC_ARG_SERVER_MAX_PENDING_REQUESTS, 16384);
    builder.AddChannelArgument(GRPC_ARG_SERVER_MAX_PENDING_REQUESTS_HARD_LIMIT, 32768);
    server_ = builder.BuildAndStart();
    if (!server_) return absl::FailedPreconditionError(absl::StrCat("Cannot listen for gRPC on ", address));
    return absl::OkStatus();
  }

  int port() const override { return port_; }

 private:
  InferenceService service_;
  HealthService health_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const std::string& address,
                                                              Inference& inference, WorkQueue& work) {
  auto server = std::make_unique<Server>(inference, work);
  RETURN_IF_ERROR(server->Open(address));
  return server;
}

}  // namespace turnout
