#include "server/engine/sampling_rules.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace turnout {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

absl::Status Require(bool condition, std::string_view message) {
  return condition ? absl::OkStatus() : absl::InvalidArgumentError(message);
}

absl::Status ValidateToken(int32_t token, std::string_view field, const TokenLimits& limits) {
  if (token >= 0 && token < limits.vocab_tokens) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("%s has the token id %d, outside 0 to %d", field, token, limits.vocab_tokens - 1));
}

// The comparisons are written so that NaN fails them.
absl::Status ValidateSettings(const SamplingSettings& settings, const TokenLimits& limits) {
  RETURN_IF_ERROR(Require(settings.temperature >= 0 && settings.temperature < kInfinity,
                          "temperature must be finite and not negative"));
  RETURN_IF_ERROR(Require(settings.top_k >= 0, "top_k must not be negative"));
  RETURN_IF_ERROR(Require(settings.top_p >= 0 && settings.top_p <= 1, "top_p must be from 0 to 1"));
  RETURN_IF_ERROR(Require(settings.min_p >= 0 && settings.min_p <= 1, "min_p must be from 0 to 1"));
  RETURN_IF_ERROR(Require(settings.repetition_penalty > 0 && settings.repetition_penalty < kInfinity,
                          "repetition_penalty must be finite and above 0"));
  RETURN_IF_ERROR(
      Require(std::isfinite(settings.presence_penalty) && std::isfinite(settings.frequency_penalty),
              "presence_penalty and frequency_penalty must be finite"));
  for (const auto& [token, bias] : settings.logit_bias) {
    RETURN_IF_ERROR(ValidateToken(token, "logit_bias", limits));
    RETURN_IF_ERROR(Require(bias < kInfinity, "a logit_bias must be a number below infinity"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateRequest(const TokenRequest& request, const TokenLimits& limits) {
  RETURN_IF_ERROR(Require(!request.prompt.empty(), "the prompt is empty"));
  RETURN_IF_ERROR(Require(request.max_tokens >= 0 && request.min_tokens >= 0,
                          "max_tokens and min_tokens must not be negative"));
  if (request.prompt.size() + (request.max_tokens > 0 ? 1 : 0) > limits.context_tokens) {
    return absl::InvalidArgumentError(
        absl::StrFormat("a prompt of %d tokens leaves no room for output in the context of %d tokens",
                        request.prompt.size(), limits.context_tokens));
  }
  RETURN_IF_ERROR(Require(request.top_logprobs >= 0 && request.top_logprobs <= kMaxTopLogprobs,
                          absl::StrCat("top_logprobs must be from 0 to ", kMaxTopLogprobs)));
  for (const int32_t token : request.prompt) RETURN_IF_ERROR(ValidateToken(token, "the prompt", limits));
  for (const int32_t token : request.generated) RETURN_IF_ERROR(ValidateToken(token, "the output", limits));
  for (const int32_t token : request.stop_tokens) {
    RETURN_IF_ERROR(ValidateToken(token, "stop_token_ids", limits));
  }
  return ValidateSettings(request.sampling, limits);
}

SamplingRules::SamplingRules(const TokenRequest& request)
    : settings_(request.sampling),
      top_logprobs_(request.top_logprobs),
      first_stop_position_(std::ssize(request.prompt) + request.min_tokens) {
  // Sorting once keeps a long prompt from costing the square of its length.
  std::vector<TokenState> facts;
  facts.reserve(settings_.logit_bias.size());
  for (const auto& [token, bias] : settings_.logit_bias) facts.push_back({.token = token, .bias = bias});
  if (settings_.repetition_penalty != 1) {
    for (const int32_t token : request.prompt) facts.push_back({.token = token, .in_prompt = true});
  }
  if (request.min_tokens > 0) {
    for (const int32_t token : request.stop_tokens) facts.push_back({.token = token, .is_stop = true});
  }
  std::ranges::stable_sort(facts, {}, &TokenState::token);
  for (const TokenState& fact : facts) {
    TokenState& state = StateOf(fact.token);
    state.bias += fact.bias;
    state.in_prompt |= fact.in_prompt;
    state.is_stop |= fact.is_stop;
  }
  for (const int32_t token : request.generated) Observe(token);
}

bool SamplingRules::DependsOnOutput() const {
  return settings_.repetition_penalty != 1 || settings_.presence_penalty != 0 ||
         settings_.frequency_penalty != 0;
}

void SamplingRules::Observe(int32_t output_token) {
  if (DependsOnOutput()) ++StateOf(output_token).output_count;
}

SamplingRules::TokenState& SamplingRules::StateOf(int32_t token) {
  const auto found = std::ranges::lower_bound(states_, token, {}, &TokenState::token);
  if (found != states_.end() && found->token == token) return *found;
  return *states_.insert(found, {.token = token});
}

Sample SamplingRules::Choose(int row, int position) const {
  Sample sample{.row = row,
                .temperature = settings_.temperature,
                .top_k = settings_.top_k,
                .top_p = settings_.top_p,
                .min_p = settings_.min_p,
                .noise = SamplingNoise(settings_.seed, settings_.choice, position),
                .top_logprobs = top_logprobs_};
  for (const TokenState& state : states_) {
    LogitAdjustment adjustment{.token = state.token, .bias = state.bias};
    if (state.in_prompt || state.output_count > 0) adjustment.repetition = settings_.repetition_penalty;
    if (state.output_count > 0) {
      adjustment.bias -=
          settings_.presence_penalty + settings_.frequency_penalty * static_cast<float>(state.output_count);
    }
    if (state.is_stop && position < first_stop_position_) adjustment.bias = -kInfinity;
    if (adjustment.repetition != 1 || adjustment.bias != 0) sample.adjustments.push_back(adjustment);
  }
  return sample;
}

Sample SamplingRules::Score(int row, int32_t token) const {
  return {.row = row, .forced_token = token, .top_logprobs = top_logprobs_};
}

}  // namespace turnout
