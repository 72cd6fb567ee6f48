// RunWorker of layout.h: the life of an attention or expert worker process.
#include <unistd.h>

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "server/cluster/expert_runner.h"
#include "server/cluster/layout.h"
#include "server/cluster/outbox.h"
#include "server/cluster/remote_experts.h"
#include "server/cluster/roster.h"
#include "server/cluster/worker_rpc.h"
#include "server/cluster/worker_wire.h"
#include "server/engine/engine.h"

namespace turnout {
namespace {

// A worker that has been given its assignment.
class Worker {
 public:
  Worker(const WorkerOptions& options, worker::Assignment assignment, CoordinatorStream& coordinator)
      : options_(options),
        assignment_(std::move(assignment)),
        coordinator_(coordinator),
        outbox_([&coordinator](const worker::WorkerMessage& message) { coordinator.Write(message); },
                kHeartbeatInterval) {}

  absl::Status Run(const BackendFactory& make_backend) {
    absl::Status status = LoadAndServe(make_backend);
    if (!status.ok()) {
      PostFailure(status);
      AwaitDismissal();  // Leaving now could lose the message.
    }
    return status;
  }

 private:
  absl::Status LoadAndServe(const BackendFactory& make_backend) {
    const bool is_expert = assignment_.has_expert_worker();
    ModelOptions parts = FromWire(assignment_.model());
    parts.attention_side = !is_expert;
    parts.experts =
        is_expert ? ExpertsOf(GetPlacement(assignment_), assignment_.expert_worker()) : ExpertSet{};
    const std::filesystem::path folder =
        options_.folder.empty() ? assignment_.folder() : options_.folder.string();

    LoadedModel loaded;
    ASSIGN_OR_RETURN(loaded.backend,
                     make_backend(options_.device.empty() ? assignment_.device() : options_.device,
                                  options_.threads > 0 ? options_.threads : assignment_.threads()));
    ASSIGN_OR_RETURN(loaded.model, Model::Load(folder, parts, *loaded.backend));
    worker::Ready ready;
    ready.set_device(loaded.backend->Info().device);
    ready.set_numerics_class(loaded.backend->Info().numerics_class);
    ready.set_experts(loaded.CountExperts());
    return is_expert ? ServeExperts(*loaded.model, std::move(ready))
                     : ServeAttention(std::move(loaded), std::move(ready));
  }

  absl::Status ServeExperts(const Model& model, worker::Ready ready) {
    ASSIGN_OR_RETURN(const auto runner, ExpertRunner::Create(model));
    ASSIGN_OR_RETURN(const auto port,
                     ListenForRows(options_.advertise, options_.secret,
                                   [&](const ExpertBatch& batch) { return runner->Run(batch); }));
    ready.set_address(port->address());
    PostReady(std::move(ready));
    AwaitDismissal();
    return absl::OkStatus();
  }

  absl::Status ServeAttention(LoadedModel loaded, worker::Ready ready) {
    worker::CoordinatorMessage message;
    if (!coordinator_.Read(message)) return absl::OkStatus();
    std::vector<std::unique_ptr<ExpertLink>> links;
    std::vector<ExpertLink*> link_views;
    for (const std::string& address : message.peers().expert_addresses()) {
      ASSIGN_OR_RETURN(links.emplace_back(), ConnectToExperts(address, options_.secret));
      link_views.push_back(links.back().get());
    }
    auto experts = std::make_unique<RemoteExperts>(*loaded.model, GetPlacement(assignment_), link_views);
    ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine,
                     Engine::Create(std::move(loaded), FromWire(assignment_.engine()), std::move(experts)));
    engine->SetSink([&](const std::vector<TokenEvent>& events) {
      // Before the events, so that whoever sees a request fail also sees that the server is not ready.
      if (const absl::Status readiness = engine->Readiness(); !readiness.ok()) PostFailure(readiness);
      worker::WorkerMessage step;
      *step.mutable_events() = ToWire(events);
      outbox_.Post(std::move(step));
    });
    *ready.mutable_limits() = ToWire(engine->Limits());
    PostReady(std::move(ready));

    while (coordinator_.Read(message)) {
      if (message.has_submit()) engine->Submit(FromWire(message.submit()));
      if (message.has_cancel()) engine->Cancel(message.cancel());
    }
    engine->SetSink(nullptr);
    for (ExpertLink* link : link_views)
      link->Abort();  // The step under way may be waiting for a silent worker.
    return absl::OkStatus();
  }

  void PostReady(worker::Ready ready) {
    worker::WorkerMessage message;
    *message.mutable_ready() = std::move(ready);
    outbox_.Post(std::move(message));
  }

  void PostFailure(const absl::Status& failure) {
    worker::WorkerMessage message;
    *message.mutable_failure() = ToWire(failure);
    outbox_.Post(std::move(message));
  }

  void AwaitDismissal() {
    for (worker::CoordinatorMessage ignored; coordinator_.Read(ignored);) {
    }
  }

  const WorkerOptions& options_;
  const worker::Assignment assignment_;
  CoordinatorStream& coordinator_;
  Outbox<worker::WorkerMessage> outbox_;
};

}  // namespace

absl::Status RunWorker(const WorkerOptions& options, const BackendFactory& make_backend) {
  if (!options.role.empty() && options.role != "attention" && options.role != "expert") {
    return absl::InvalidArgumentError(
        absl::StrCat("a worker's role is \"attention\" or \"expert\", not \"", options.role, "\""));
  }
  ASSIGN_OR_RETURN(const auto coordinator, JoinCluster(options.join, options.secret));
  worker::WorkerMessage hello;
  hello.mutable_hello()->set_role(options.role);
  hello.mutable_hello()->set_pid(getpid());
  coordinator->Write(hello);
  worker::CoordinatorMessage reply;
  if (!coordinator->Read(reply)) {
    const absl::Status refusal = coordinator->Finish();
    return {refusal.code(), absl::StrCat("cannot join ", options.join, ": ", refusal.message())};
  }
  return Worker(options, reply.assignment(), *coordinator).Run(make_backend);
}

}  // namespace turnout
