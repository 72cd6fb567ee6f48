// The rules of a request: what is valid, what the defaults are, and which tokens a prompt stands for.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cluster/served_model.h"
#include "server/engine/token_backend.h"
#include "turnout/v1/inference.pb.h"

namespace turnout {

class RequestRules {
 public:
  // With kMustFit, a prompt that is plainly too long for the context may be refused early.
  enum class Length { kAny, kMustFit };

  // `model` must outlive this.
  RequestRules(const ServedModel& model, const TokenLimits& limits);

  absl::Status CheckModelName(std::string_view name) const;
  absl::StatusOr<std::vector<int32_t>> Encode(const v1::Prompt& prompt, Length length) const;
  absl::StatusOr<std::string> Decode(const v1::DetokenizeRequest& request) const;
  // One back-end request for each choice, in order of index, with no id or cache key yet.
  absl::StatusOr<std::vector<TokenRequest>> Lower(const v1::GenerateRequest& request) const;

  const v1::Model& description() const { return description_; }

 private:
  absl::Status CheckTokens(std::string_view field, std::span<const int32_t> tokens) const;
  absl::StatusOr<SamplingSettings> LowerSampling(const v1::Sampling& given) const;
  absl::StatusOr<TokenRequest> LowerSettings(const v1::GenerateRequest& request) const;
  absl::StatusOr<int> OutputLimit(const v1::GenerateRequest& request, int64_t prompt_tokens) const;

  const ServedModel& model_;
  TokenLimits limits_;
  v1::Model description_;
};

}  // namespace turnout
