// One step's work as a back end sees it, and what comes back.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/numerics.h"

namespace turnout {

inline constexpr int kPageTokens = 32;
inline constexpr int kMaxTopLogprobs = 20;
inline constexpr int32_t kNoPage = -1;

// Stands in `Batch::tokens` for the token that sample `index` of the workspace's previous step chose, so that
// a step can start before the host has seen the last one's result.
constexpr int32_t PendingToken(int index) { return -1 - index; }
TURNOUT_HOST_DEVICE constexpr int PendingSample(int32_t token) { return -1 - token; }

// A run of consecutive positions of one sequence. It may read pages that it shares with other sequences only
// if an earlier step wrote them.
struct SequenceSlice {
  int first_row = 0;  // Slices tile the batch's rows, in order.
  int rows = 0;
  int first_position = 0;
  // pages[kind][position / kPageTokens], through the slice's last position. A page that lies wholly before
  // the window of the slice's first row may be kNoPage.
  std::vector<std::vector<int32_t>> pages;
};

// score = (logit > 0 ? logit / repetition : logit * repetition) + bias. A bias of minus infinity bans the
// token.
struct LogitAdjustment {
  int32_t token = 0;
  float repetition = 1;
  float bias = 0;
};

// The number in [0, 1) that decides a draw.
constexpr float SamplingNoise(uint64_t seed, int choice, int position) {
  return static_cast<float>(HashPair(HashPair(seed, choice), position) >> 40) * 0x1p-24F;
}

// Temperatures below this are greedy.
inline constexpr float kMinTemperature = 1e-5F;

// How to choose a token from one row's logits:
//  1. Adjustments and the mask turn logits into scores. If that bans every token, the result is token 0.
//  2. Greedy takes the highest score, and the lowest token among equals.
//  3. Otherwise a token's mass is exp((score - highest score) / temperature). Top-k keeps the scores at or
//  above
//     the k-th highest. Top-p keeps those at or above the highest score at which they hold `top_p` of the
//     mass that top-k left. Min-p keeps masses of at least `min_p`.
//  4. The draw is the first kept token, by id, at which the running mass exceeds `noise` times the kept mass.
struct Sample {
  int row = 0;
  float temperature = 0;
  int top_k = 0;  // 0 is off.
  float top_p = 1;
  float min_p = 0;
  float noise = 0;
  int32_t forced_token = -1;  // If not negative, it is the result: this is how a prompt is scored.
  int top_logprobs = 0;
  std::vector<LogitAdjustment> adjustments;  // Sorted by token, each at most once.
  std::vector<uint32_t> allowed;             // Empty, or a bit for each token, lowest bit first.
};

struct Batch {
  std::vector<int32_t> tokens;  // One for each row: an id or a PendingToken.
  std::vector<SequenceSlice> sequences;
  std::vector<Sample> samples;
};

// Logprobs are those of the raw logits, before step 1 of `Sample`.
struct TokenLogprob {
  int32_t token = 0;
  float logprob = 0;

  bool operator==(const TokenLogprob&) const = default;
};

struct SampleResult {
  TokenLogprob chosen;
  std::vector<TokenLogprob> top;  // Most likely first, the lowest token first among equals.

  bool operator==(const SampleResult&) const = default;
};

}  // namespace turnout
