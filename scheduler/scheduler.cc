#include "scheduler/scheduler.h"

#include <algorithm>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"

namespace turnout {

int Scheduler::Sequence::PlannableEnd() const {
  const bool can_look_ahead = has_pending_token() && !request.needs_last_token;
  // Nothing follows the very last token, so it is never computed.
  return std::min(known() + (can_look_ahead ? 1 : 0), request.max_length - 1);
}

Scheduler::Scheduler(SchedulerOptions options)
    : options_(std::move(options)), pages_(options_.page_tokens, options_.kinds) {
  CHECK_GT(options_.max_running, 0);
  CHECK_LE(options_.max_running, std::min(options_.step_rows, options_.step_samples));
  CHECK(!options_.kinds.empty());
  const int context_pages = PagesFor(options_.context_tokens, options_.page_tokens);
  for (const KvKind& kind : options_.kinds) {
    CHECK(kind.pages >= context_pages ||
          (kind.window > 0 &&
           kind.pages >= WindowPages(kind.window, options_.step_rows, options_.page_tokens)));
  }
}

absl::Status Scheduler::Add(SequenceRequest request) {
  const int known = static_cast<int>(request.tokens.size());
  const int next_sample = request.score ? 1 : known;
  CHECK(known > 0 && known <= request.max_length && next_sample < request.max_length);
  CHECK_LE(request.max_length, options_.context_tokens);
  if (sequences_.size() >= options_.max_requests) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the queue is full: ", options_.max_requests, " requests are running or waiting"));
  }
  auto sequence = std::make_unique<Sequence>();
  sequence->pages = pages_.Open(request.cache_key, request.tokens);
  sequence->next_sample = next_sample;
  sequence->request = std::move(request);
  const uint64_t id = sequence->request.id;
  waiting_.push_back(sequence.get());
  CHECK(sequences_.emplace(id, std::move(sequence)).second);
  return absl::OkStatus();
}

bool Scheduler::Cancel(uint64_t id) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return false;
  Remove(*found->second);
  return true;
}

void Scheduler::Remove(Sequence& sequence) {
  if (sequence.is_running) {
    pages_.Detach(sequence.pages, sequence.computed);
    running_.erase(std::ranges::find(running_, &sequence));
  } else {
    waiting_.erase(std::ranges::find(waiting_, &sequence));
  }
  pages_.Close(sequence.pages);
  sequences_.erase(sequences_.find(sequence.request.id));
}

StepPlan Scheduler::Plan() {
  CHECK_LE(uncommitted_, 1);
  ++step_;
  int decoding = 0;
  for (Sequence* sequence : running_) {
    pages_.Settle(sequence->pages, sequence->computed);
    decoding += sequence->IsDecoding() ? 1 : 0;
  }
  Draft draft{.spare_rows = options_.step_rows - decoding, .spare_samples = options_.step_samples - decoding};
  draft.plan.slices.reserve(running_.size());
  if (PlanRunning(draft)) PlanWaiting(draft);
  if (!draft.plan.slices.empty()) ++uncommitted_;
  return std::move(draft.plan);
}

bool Scheduler::PlanRunning(Draft& draft) {
  const int64_t preemptions_before = preemptions_;
  // NOLINTNEXTLINE(modernize-loop-convert): preemption shortens the vector.
  for (size_t i = 0; i < running_.size(); ++i) {
    Sequence& sequence = *running_[i];
    if (sequence.IsDecoding()) {
      ++draft.spare_rows;
      ++draft.spare_samples;
    }
    while (!PlanSlice(sequence, draft)) {
      // The latest keeps its pages and waits: they may be enough once another sequence has ended.
      if (&sequence == running_.back()) return false;
      PreemptLatest();
    }
  }
  return preemptions_ == preemptions_before;
}

void Scheduler::PlanWaiting(Draft& draft) {
  auto next = waiting_.begin();
  while (next != waiting_.end() && running() < options_.max_running && draft.spare_rows > 0 &&
         draft.spare_samples > 0) {
    Sequence& sequence = **next;
    // The cache holds no logits, so a row with a sample is always computed.
    const int reusable = std::min(sequence.next_sample, sequence.known()) - 1;
    const int cached = pages_.CachedTokens(sequence.pages, reusable);
    if (cached + options_.page_tokens <= reusable && pages_.IsBeingWritten(sequence.pages, cached, step_)) {
      ++next;  // One step later this is a hit. That is how the choices of one call share their prompt.
      continue;
    }
    // A spare page for each running sequence keeps the newcomer from being preempted at once.
    if (!pages_.HasRoomToStart(sequence.pages, cached, sequence.PlannableEnd(), options_.step_rows,
                               running())) {
      return;
    }
    pages_.Attach(sequence.pages, cached);
    sequence.computed = cached;
    sequence.is_running = true;
    if (sequence.cached_tokens < 0) sequence.cached_tokens = cached;
    running_.push_back(&sequence);
    next = waiting_.erase(next);
    CHECK(PlanSlice(sequence, draft));
  }
}

bool Scheduler::PlanSlice(Sequence& sequence, Draft& draft) {
  const int begin = sequence.computed;
  const int first_sampled_row = sequence.next_sample - 1;
  const int end =
      std::min({sequence.PlannableEnd(), begin + draft.spare_rows, first_sampled_row + draft.spare_samples});
  if (end <= begin) return true;
  if (!pages_.Reserve(sequence.pages, begin, end, step_)) return false;

  const int samples = std::max(0, end - first_sampled_row);
  draft.plan.slices.push_back({.id = sequence.request.id,
                               .first_position = begin,
                               .rows = end - begin,
                               .samples = samples,
                               .pending_sample = end > sequence.known() ? sequence.last_sample : -1,
                               .tokens = sequence.request.tokens,
                               .pages = sequence.pages.tables});
  draft.spare_rows -= end - begin;
  draft.spare_samples -= samples;
  draft.samples += samples;
  sequence.computed = end;
  sequence.next_sample += samples;
  if (samples > 0) sequence.last_sample = draft.samples - 1;
  return true;
}

void Scheduler::PreemptLatest() {
  Sequence* victim = running_.back();
  running_.pop_back();
  pages_.Detach(victim->pages, victim->computed);
  victim->is_running = false;
  waiting_.push_front(victim);
  ++preemptions_;
}

std::vector<Progress> Scheduler::Commit(const StepPlan& plan, std::span<const int32_t> sampled) {
  CHECK_GT(uncommitted_--, 0);
  std::vector<Progress> result;
  result.reserve(plan.slices.size());
  int samples = 0;
  for (const PlannedSlice& slice : plan.slices) {
    samples += slice.samples;
    const auto found = sequences_.find(slice.id);
    if (slice.samples == 0 || found == sequences_.end()) continue;
    Sequence& sequence = *found->second;
    SequenceRequest& request = sequence.request;

    Progress& progress = result.emplace_back();
    progress.id = slice.id;
    progress.first_sample = samples - slice.samples;
    progress.position = slice.first_position + slice.rows;
    progress.has_token = progress.position == sequence.known();
    progress.scored = slice.samples - (progress.has_token ? 1 : 0);
    progress.cached_tokens = sequence.cached_tokens;
    if (progress.position + 1 == request.max_length) progress.end = Progress::End::kLength;
    if (progress.has_token) {
      const int32_t token = sampled[samples - 1];
      request.tokens.push_back(token);
      pages_.Extend(sequence.pages, request.tokens);
      if (std::ranges::count(request.stop_tokens, token) > 0) progress.end = Progress::End::kStopToken;
    }
    if (progress.end != Progress::End::kNone) Remove(sequence);
  }
  return result;
}

}  // namespace turnout
