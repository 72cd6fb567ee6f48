// One thread's view of an engine: takes requests, lowers the scheduler's plans to batches and runs them.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "model/forward.h"
#include "scheduler/scheduler.h"
#include "server/engine/sampling_rules.h"
#include "server/engine/token_backend.h"

namespace turnout {

class StepRunner {
 public:
  // With `plan_ahead`, a step starts before the one before it has finished.
  StepRunner(ForwardPass& pass, const SchedulerOptions& options, const TokenLimits& limits, bool plan_ahead);

  void Add(TokenRequest request);
  void Cancel(uint64_t id);
  // Starts a step if there is work, and finishes the oldest unless another should be started first. After an
  // error, only EndAll and TakeEvents may be called.
  absl::Status Advance();
  void EndAll(const absl::Status& error);

  bool idle() const { return rules_.empty() && in_flight_.empty(); }
  std::vector<TokenEvent> TakeEvents();
  int64_t preemptions() const { return scheduler_.preemptions(); }

 private:
  absl::Status Admit(TokenRequest request);
  void Lower(const StepPlan& plan);
  absl::Status FinishOldest();

  ForwardPass& pass_;
  Scheduler scheduler_;
  TokenLimits limits_;
  size_t max_in_flight_;
  absl::flat_hash_map<uint64_t, SamplingRules> rules_;  // Of each request that has not ended.
  std::deque<StepPlan> in_flight_;
  Batch batch_;  // Kept between steps, so that its page tables are not allocated again.
  std::vector<TokenEvent> events_;
};

}  // namespace turnout
