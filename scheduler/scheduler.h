// Continuous batching: decides which positions of which sequences each step computes.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "scheduler/kv_pages.h"

namespace turnout {

struct SchedulerOptions {
  int page_tokens = 0;
  std::vector<KvKind> kinds;  // Each must have the pages for one sequence of `context_tokens` running alone.
  int context_tokens = 0;
  int step_rows = 0;
  int step_samples = 0;
  int max_running = 0;   // At most `step_rows` and `step_samples`, so that every stream is in every step.
  int max_requests = 0;  // Running plus waiting.
};

struct SequenceRequest {
  uint64_t id = 0;
  std::vector<int32_t> tokens;
  int max_length = 0;  // Of `tokens` and the output together; within the context.
  std::vector<int32_t> stop_tokens;
  bool score = false;             // Each of `tokens` but the first needs a sample too.
  bool needs_last_token = false;  // A sample cannot be planned until the one before it has been committed.
  std::string cache_key;
};

struct PlannedSlice {
  uint64_t id = 0;
  int first_position = 0;
  int rows = 0;
  int samples = 0;  // This many last rows each score or choose the token that follows them.
  // If the last row's token is not in `tokens` yet, the sample of the previous step that chooses it.
  int pending_sample = -1;
  // These two are views, valid until the scheduler is next changed.
  std::span<const int32_t> tokens;              // All that are known, from position 0.
  std::span<const std::vector<int32_t>> pages;  // [kind][position / page_tokens]
};

// Rows and samples are numbered in the order of the slices.
struct StepPlan {
  std::vector<PlannedSlice> slices;
};

// What a step's samples meant for one sequence.
struct Progress {
  enum class End { kNone, kStopToken, kLength };

  uint64_t id = 0;
  int first_sample = 0;
  int scored = 0;          // Samples that scored given tokens.
  bool has_token = false;  // Whether the sample after those chose a new token,
  int position = 0;        // and where that token stands.
  int cached_tokens = 0;   // What the prefix cache supplied when the sequence first ran.
  End end = End::kNone;
};

// First come, first served. When pages run out the latest arrivals give theirs up and are computed again
// later, so the earliest always advances.
class Scheduler {
 public:
  explicit Scheduler(SchedulerOptions options);

  // The request must need at least one sample.
  absl::Status Add(SequenceRequest request);
  // Returns false if the sequence has ended already.
  bool Cancel(uint64_t id);

  // At most one earlier plan may be uncommitted. An empty plan is no step, and is not committed.
  StepPlan Plan();
  // Takes the oldest uncommitted plan and a token for each of its samples. Sequences that have ended since
  // it was made are passed over.
  std::vector<Progress> Commit(const StepPlan& plan, std::span<const int32_t> sampled);

  int running() const { return static_cast<int>(running_.size()); }
  int waiting() const { return static_cast<int>(waiting_.size()); }
  int64_t preemptions() const { return preemptions_; }
  const KvPages& pages() const { return pages_; }

 private:
  struct Sequence {
    SequenceRequest request;  // Its tokens grow with the output.
    SequencePages pages;
    bool is_running = false;
    int computed = 0;     // Positions that are cached or in a plan.
    int next_sample = 0;  // The position of the first token that no plan scores or chooses.
    int last_sample = 0;  // The number, within its step, of the latest sample planned.
    int cached_tokens = -1;

    int known() const { return static_cast<int>(request.tokens.size()); }
    bool has_pending_token() const { return next_sample > known(); }
    // The end of the positions that can be planned now.
    int PlannableEnd() const;
    bool IsDecoding() const { return PlannableEnd() - computed == 1; }
  };

  // A plan in the making.
  struct Draft {
    StepPlan plan;
    int samples = 0;
    int spare_rows = 0;  // What is left of the budgets, beyond the share of the decoding sequences.
    int spare_samples = 0;
  };

  // Returns false if pages ran short.
  bool PlanRunning(Draft& draft);
  void PlanWaiting(Draft& draft);
  // Plans as many rows as the spare budgets allow. Returns false if there are no pages for them.
  bool PlanSlice(Sequence& sequence, Draft& draft);
  void PreemptLatest();
  void Remove(Sequence& sequence);

  SchedulerOptions options_;
  KvPages pages_;
  absl::flat_hash_map<uint64_t, std::unique_ptr<Sequence>> sequences_;
  std::vector<Sequence*> running_;  // Earliest first.
  std::deque<Sequence*> waiting_;
  int64_t step_ = 0;
  int uncommitted_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace turnout
