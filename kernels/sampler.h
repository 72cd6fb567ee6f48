// Chooses a token from a row of logits on the host, as `Sample` specifies.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "kernels/batch.h"

namespace turnout {

// Holds scratch space, so each thread needs its own. A NaN counts as the lowest logit, and logprobs are
// always finite. The vocabulary is handled in blocks whose highest score is known, so that filters skip most
// of it and nothing large is sorted.
class Sampler {
 public:
  // The instruction set in use. The result depends on it and on the arguments alone.
  static std::string_view Target();

  SampleResult Choose(std::span<const float> logits, const Sample& sample);

 private:
  void Adjust(const Sample& sample, int tokens);
  // Sets `live_blocks_` to those with a score at or above `floor`.
  void FindLiveBlocks(float floor);
  float KthHighestScore(int k);
  std::vector<TokenLogprob> TopScores(int count);
  float TopPFloor(float floor, float highest, float top_p);
  int32_t Draw(float highest, const Sample& sample);

  std::vector<float> scores_;  // Filled up to whole blocks with minus infinity.
  std::vector<float> masses_;
  std::vector<float> block_highest_;
  std::vector<int> live_blocks_;
  std::vector<float> scratch_;
};

}  // namespace turnout
