// An attention worker's engine: sizes the KV cache and runs the step loop on a thread of its own.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/backend.h"
#include "model/experts.h"
#include "model/forward.h"
#include "model/model.h"
#include "server/engine/engine_options.h"
#include "server/engine/guarded_sink.h"
#include "server/engine/step_runner.h"
#include "server/engine/token_backend.h"

namespace turnout {

// A back end and the weights that live on it.
struct LoadedModel {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Model> model;

  // The (layer, expert) pairs held.
  int CountExperts() const;
};

// A step that fails leaves the KV cache in doubt. The engine then ends all requests with UNAVAILABLE, now and
// later, and is no longer ready.
class Engine final : public TokenBackend {
 public:
  // With no `experts`, the model holds them all.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(LoadedModel loaded, const EngineOptions& options,
                                                        std::unique_ptr<Experts> experts = nullptr);
  // Waits for the step under way, and ends the remaining requests with UNAVAILABLE.
  ~Engine() override;

  void SetSink(EventSink sink) override { sink_.Set(std::move(sink)); }
  void Submit(TokenRequest request) override;
  void Cancel(uint64_t id) override;
  TokenLimits Limits() const override { return limits_; }
  absl::Status Readiness() const override;
  std::vector<WorkerInfo> Workers() const override;

  int64_t preemptions() const { return preemptions_; }

 private:
  struct Inbox {
    std::vector<TokenRequest> requests;
    std::vector<uint64_t> cancellations;
    bool stop = false;

    bool HasMail() const { return stop || !requests.empty() || !cancellations.empty(); }
  };

  Engine(LoadedModel loaded, std::unique_ptr<Experts> experts);

  absl::Status Start(const EngineOptions& options);
  Inbox TakeInbox(bool wait);
  void Run();
  // Returns when asked to stop, or when a step fails.
  absl::Status Serve();

  LoadedModel loaded_;
  std::unique_ptr<Experts> experts_;
  KvCaches caches_;
  std::unique_ptr<ForwardPass> pass_;
  std::unique_ptr<StepRunner> runner_;
  TokenLimits limits_;
  WorkerInfo info_;
  GuardedSink sink_;
  std::atomic<int64_t> preemptions_ = 0;

  mutable absl::Mutex mutex_;
  Inbox inbox_ ABSL_GUARDED_BY(mutex_);
  absl::Status readiness_ ABSL_GUARDED_BY(mutex_);
  std::thread thread_;
};

}  // namespace turnout
