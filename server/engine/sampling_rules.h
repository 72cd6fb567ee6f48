// Turns a request's settings and output so far into the Sample that chooses its next token.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "kernels/batch.h"
#include "server/engine/token_backend.h"

namespace turnout {

// Checks all that the scheduler and the kernels assume of a request.
absl::Status ValidateRequest(const TokenRequest& request, const TokenLimits& limits);

class SamplingRules {
 public:
  explicit SamplingRules(const TokenRequest& request);

  // If so, Choose needs every earlier token to have been observed.
  bool DependsOnOutput() const;
  void Observe(int32_t output_token);

  // The sample that chooses the token at `position` from the logits of `row`.
  Sample Choose(int row, int position) const;
  // The sample that reports how likely `token` is.
  Sample Score(int row, int32_t token) const;

 private:
  struct TokenState {
    int32_t token = 0;
    float bias = 0;
    int output_count = 0;
    bool in_prompt = false;
    bool is_stop = false;
  };

  TokenState& StateOf(int32_t token);

  SamplingSettings settings_;
  int top_logprobs_;
  int64_t first_stop_position_;
  std::vector<TokenState> states_;  // Sorted by token; only those that some rule touches.
};

}  // namespace turnout
