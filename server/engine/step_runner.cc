#include "server/engine/step_runner.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/engine/guarded_sink.h"

namespace turnout {

static_assert(PagePool::kNone == kNoPage);

StepRunner::StepRunner(ForwardPass& pass, const SchedulerOptions& options, const TokenLimits& limits,
                       bool plan_ahead)
    : pass_(pass), scheduler_(options), limits_(limits), max_in_flight_(plan_ahead ? 2 : 1) {}

void StepRunner::Add(TokenRequest request) {
  const uint64_t id = request.id;
  if (absl::Status status = Admit(std::move(request)); !status.ok()) {
    events_.push_back(ErrorEvent(id, std::move(status)));
  }
}

absl::Status StepRunner::Admit(TokenRequest request) {
  RETURN_IF_ERROR(ValidateRequest(request, limits_));
  SamplingRules rules(request);
  const auto max_length = static_cast<int>(
      std::min<int64_t>(std::ssize(request.prompt) + request.max_tokens, limits_.context_tokens));
  // An attempt that got as far as a token has delivered the prompt's scores.
  const bool score = request.prompt_logprobs && request.generated.empty() && request.prompt.size() > 1;
  std::vector<int32_t> tokens = std::move(request.prompt);
  tokens.insert(tokens.end(), request.generated.begin(), request.generated.end());
  if (!score && tokens.size() >= max_length) {
    events_.push_back({.id = request.id, .finish = FinishReason::kLength});
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(scheduler_.Add({.id = request.id,
                                  .tokens = std::move(tokens),
                                  .max_length = max_length,
                                  .stop_tokens = std::move(request.stop_tokens),
                                  .score = score,
                                  .needs_last_token = rules.DependsOnOutput(),
                                  .cache_key = std::move(request.cache_key)}));
  rules_.emplace(request.id, std::move(rules));
  return absl::OkStatus();
}

void StepRunner::Cancel(uint64_t id) {
  if (!scheduler_.Cancel(id)) return;
  rules_.erase(id);
  events_.push_back(ErrorEvent(id, absl::CancelledError("the request was cancelled")));
}

void StepRunner::EndAll(const absl::Status& error) {
  for (const auto& [id, rules] : rules_) events_.push_back(ErrorEvent(id, error));
  rules_.clear();
  in_flight_.clear();
}

std::vector<TokenEvent> StepRunner::TakeEvents() { return std::exchange(events_, {}); }

absl::Status StepRunner::Advance() {
  StepPlan plan = scheduler_.Plan();
  if (!plan.slices.empty()) {
    Lower(plan);
    RETURN_IF_ERROR(pass_.Run(batch_));
    in_flight_.push_back(std::move(plan));
    if (in_flight_.size() < max_in_flight_) return absl::OkStatus();
  }
  return in_flight_.empty() ? absl::OkStatus() : FinishOldest();
}

void StepRunner::Lower(const StepPlan& plan) {
  batch_.tokens.clear();
  batch_.samples.clear();
  batch_.sequences.resize(plan.slices.size());
  for (size_t i = 0; i < plan.slices.size(); ++i) {
    const PlannedSlice& slice = plan.slices[i];
    SequenceSlice& sequence = batch_.sequences[i];
    sequence.first_row = static_cast<int>(batch_.tokens.size());
    sequence.rows = slice.rows;
    sequence.first_position = slice.first_position;
    sequence.pages.assign(slice.pages.begin(), slice.pages.end());

    const bool is_pending = slice.pending_sample >= 0;
    const auto known = slice.tokens.subspan(slice.first_position, slice.rows - (is_pending ? 1 : 0));
    batch_.tokens.insert(batch_.tokens.end(), known.begin(), known.end());
    if (is_pending) batch_.tokens.push_back(PendingToken(slice.pending_sample));

    const SamplingRules& rules = rules_.at(slice.id);
    for (int offset = slice.rows - slice.samples; offset < slice.rows; ++offset) {
      const int row = sequence.first_row + offset;
      const int next = slice.first_position + offset + 1;
      batch_.samples.push_back(next < slice.tokens.size() ? rules.Score(row, slice.tokens[next])
                                                          : rules.Choose(row, next));
    }
  }
}

absl::Status StepRunner::FinishOldest() {
  ASSIGN_OR_RETURN(std::vector<SampleResult> results, pass_.Finish());
  std::vector<int32_t> sampled(results.size());
  std::ranges::transform(results, sampled.begin(),
                         [](const SampleResult& result) { return result.chosen.token; });
  const std::vector<Progress> step = scheduler_.Commit(in_flight_.front(), sampled);
  in_flight_.pop_front();

  events_.reserve(events_.size() + step.size());
  for (const Progress& progress : step) {
    TokenEvent& event = events_.emplace_back();
    event.id = progress.id;
    event.cached_tokens = progress.cached_tokens;
    const auto first = std::make_move_iterator(results.begin() + progress.first_sample);
    event.prompt_logprobs.assign(first, first + progress.scored);
    if (progress.has_token) {
      event.token = first[progress.scored];
      event.position = progress.position;
      rules_.at(progress.id).Observe(event.token->chosen.token);
    }
    if (progress.end != Progress::End::kNone) {
      event.finish = progress.end == Progress::End::kStopToken ? FinishReason::kStop : FinishReason::kLength;
      rules_.erase(progress.id);
    }
  }
  return absl::OkStatus();
}

}  // namespace turnout
