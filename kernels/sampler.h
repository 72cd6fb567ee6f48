// Chooses a token from a row of logits on the host, as `Sample` specifies.
#pragma once

#include <span>
#include <vector>

#include "kernels/batch.h"

namespace turnout {

// Holds scratch space, so each thread needs its own. The result depends on the arguments alone. A NaN counts
// as the lowest logit, and logprobs are always finite.
class Sampler {
 public:
  SampleResult Choose(std::span<const float> logits, const Sample& sample);

 private:
  int32_t Draw(std::span<const float> scores, float highest, const Sample& sample);

  std::vector<float> scores_;
  std::vector<float> masses_;
  std::vector<float> block_highest_;
};

}  // namespace turnout
