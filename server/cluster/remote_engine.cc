#include "server/cluster/remote_engine.h"

#include <algorithm>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/cpu/thread_pool.h"
#include "model/config.h"
#include "scheduler/placement.h"
#include "server/cluster/child_process.h"
#include "server/cluster/roster.h"
#include "server/cluster/worker_wire.h"
#include "server/engine/guarded_sink.h"
#include "spdlog/spdlog.h"

namespace turnout {
namespace {

absl::StatusOr<Placement> PlaceModel(const LayoutOptions& options) {
  ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(options.folder));
  std::vector<std::vector<int64_t>> expert_bytes;
  int experts = 0;
  for (int layer = 0; layer < spec.layers.size(); ++layer) {
    expert_bytes.emplace_back(spec.layers[layer].ffn.experts,
                              BytesPerExpert(spec, options.model.weights, layer));
    experts += spec.layers[layer].ffn.experts;
  }
  if (options.expert_workers > experts) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d expert workers are more than the model's %d experts", options.expert_workers, experts));
  }
  return PlaceExperts(expert_bytes, options.expert_workers);
}

// Attention and experts take turns, so the attention worker may use every core, and the expert workers, which
// run at the same time, divide them.
int ExpertThreads(const LayoutOptions& options, int index) {
  if (options.threads > 0 || options.worker_command.empty()) return options.threads;
  const int cores = cpu::AvailableCores();
  return std::max(1, cores / options.expert_workers + (index < cores % options.expert_workers ? 1 : 0));
}

absl::StatusOr<std::vector<worker::Assignment>> Assign(const LayoutOptions& options) {
  ASSIGN_OR_RETURN(const Placement placement, PlaceModel(options));
  worker::Assignment attention;
  attention.set_id("attention-0");
  attention.set_folder(std::filesystem::absolute(options.folder).string());
  attention.set_device(options.device);
  attention.set_threads(options.threads);
  *attention.mutable_model() = ToWire(options.model);
  *attention.mutable_engine() = ToWire(options.engine);
  SetPlacement(placement, attention);

  std::vector<worker::Assignment> assignments(1 + options.expert_workers, attention);
  for (int index = 0; index < options.expert_workers; ++index) {
    worker::Assignment& expert = assignments[1 + index];
    expert.set_id(absl::StrCat("expert-", index));
    expert.set_expert_worker(index);
    expert.set_threads(ExpertThreads(options, index));
  }
  return assignments;
}

std::string RandomSecret() {
  std::random_device entropy;
  return absl::StrFormat("%08x%08x%08x%08x", entropy(), entropy(), entropy(), entropy());
}

class RemoteEngine final : public TokenBackend {
 public:
  explicit RemoteEngine(std::vector<worker::Assignment> assignments)
      : events_([this](std::vector<TokenEvent> events) { sink_.Deliver(std::move(events)); }),
        roster_(std::move(assignments),
                {.on_events = [this](std::vector<TokenEvent> events) { Forward(std::move(events)); },
                 .on_outage = [this](const absl::Status& outage) { EndAll(outage); }}) {}

  ~RemoteEngine() override {
    roster_.Close();
    EndAll(absl::UnavailableError("the server is shutting down"));
    // The attention worker goes first, or it would report the loss of the others.
    for (std::unique_ptr<ChildProcess>& child : children_) child.reset();
  }

  absl::Status Start(const LayoutOptions& options) {
    const bool launches = !options.worker_command.empty();
    // Even on loopback, this keeps the machine's other users out.
    const bool needs_own_secret = launches && options.secret.empty() && IsLoopback(options.listen);
    const std::string secret = needs_own_secret ? RandomSecret() : options.secret;
    ASSIGN_OR_RETURN(port_, ListenForWorkers(options.listen, secret,
                                             [this](WorkerStream& stream) { return roster_.Host(stream); }));
    if (launches) {
      for (const WorkerInfo& worker : roster_.Workers()) Launch(options.worker_command, worker.role, secret);
    } else {
      spdlog::info("Waiting for an attention worker and {} expert workers to join at {}",
                   options.expert_workers, port_->address());
    }
    ASSIGN_OR_RETURN(limits_, roster_.AwaitReady());
    return absl::OkStatus();
  }

  void SetSink(EventSink sink) override { sink_.Set(std::move(sink)); }

  void Submit(TokenRequest request) override {
    worker::CoordinatorMessage message;
    *message.mutable_submit() = ToWire(request);
    // Under this lock, an outage either shows here or finds the request in `live_`.
    absl::MutexLock lock(mutex_);
    if (absl::Status outage = roster_.Readiness(); !outage.ok()) {
      return events_.Post({ErrorEvent(request.id, std::move(outage))});
    }
    live_.insert(request.id);
    roster_.PostToAttention(std::move(message));
  }

  void Cancel(uint64_t id) override {
    worker::CoordinatorMessage message;
    message.set_cancel(id);
    roster_.PostToAttention(std::move(message));
  }

  TokenLimits Limits() const override { return limits_; }
  absl::Status Readiness() const override { return roster_.Readiness(); }
  std::vector<WorkerInfo> Workers() const override { return roster_.Workers(); }

 private:
  void Launch(std::vector<std::string> command, const std::string& role, const std::string& secret) {
    command.insert(command.end(), {"--join", port_->address(), "--role", role});
    children_.push_back(
        std::make_unique<ChildProcess>(std::move(command), absl::StrCat(kClusterSecretVariable, "=", secret),
                                       [this](const absl::Status& exit) { roster_.AbortStart(exit); }));
  }

  void Forward(std::vector<TokenEvent> events) {
    absl::MutexLock lock(mutex_);
    // A worker that was silent may go on with requests that have been ended here.
    std::erase_if(events, [&](const TokenEvent& event) { return !live_.contains(event.id); });
    for (const TokenEvent& event : events) {
      if (event.finish != FinishReason::kNone) live_.erase(event.id);
    }
    events_.Post(std::move(events));
  }

  void EndAll(const absl::Status& error) {
    absl::MutexLock lock(mutex_);
    std::vector<TokenEvent> events;
    for (const uint64_t id : std::exchange(live_, {})) {
      events.push_back(ErrorEvent(id, error));
      Cancel(id);
    }
    events_.Post(std::move(events));
  }

  // Each member's threads use only the members above it.
  TokenLimits limits_;
  GuardedSink sink_;
  Outbox<std::vector<TokenEvent>> events_;
  absl::Mutex mutex_;
  absl::flat_hash_set<uint64_t> live_ ABSL_GUARDED_BY(mutex_);
  Roster roster_;
  std::unique_ptr<WorkerPort> port_;
  std::vector<std::unique_ptr<ChildProcess>> children_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<TokenBackend>> StartRemoteEngine(const LayoutOptions& options) {
  ASSIGN_OR_RETURN(std::vector<worker::Assignment> assignments, Assign(options));
  auto engine = std::make_unique<RemoteEngine>(std::move(assignments));
  RETURN_IF_ERROR(engine->Start(options));
  return engine;
}

}  // namespace turnout
