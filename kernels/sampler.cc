#include "kernels/sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/sampler.cc"
#include "hwy/foreach_target.h"  // Must come before the other Highway headers.
// clang-format off
#include "hwy/highway.h"
#include "hwy/contrib/math/math-inl.h"
// clang-format on

#ifndef TURNOUT_SAMPLER_CONSTANTS
#define TURNOUT_SAMPLER_CONSTANTS
namespace turnout {
namespace {

constexpr int kBlock = 64;
// Scores are clamped to this, so that the difference of two is finite.
constexpr float kMaxScore = 1e30F;
constexpr float kBanned = -std::numeric_limits<float>::infinity();

inline float Sanitize(float score) { return score > -kMaxScore ? std::min(score, kMaxScore) : -kMaxScore; }

}  // namespace
}  // namespace turnout
#endif

HWY_BEFORE_NAMESPACE();
namespace turnout::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, kBlock>;
using Vec = hn::Vec<Floats>;

HWY_INLINE Vec Mass(const float* scores, float highest, float inverse_temperature) {
  const Floats d;
  const Vec gap = hn::Sub(hn::LoadU(d, scores), hn::Set(d, highest));
  // Masses below e^-80 count as zero, which keeps slow subnormal numbers out of the sums.
  const Vec exponent = hn::Max(hn::Mul(gap, hn::Set(d, inverse_temperature)), hn::Set(d, -80.0F));
  return hn::IfThenElseZero(hn::Gt(exponent, hn::Set(d, -80.0F)), hn::Exp(d, exponent));
}

void SanitizeBlocks(const float* logits, int blocks, float* scores, float* block_highest) {
  const Floats d;
  const Vec lowest = hn::Set(d, -kMaxScore);
  for (int block = 0; block < blocks; ++block) {
    Vec highest = lowest;
    for (int i = block * kBlock; i < (block + 1) * kBlock; i += hn::Lanes(d)) {
      const Vec logit = hn::LoadU(d, logits + i);
      const Vec score = hn::IfThenElse(hn::Gt(logit, lowest), hn::Min(logit, hn::Set(d, kMaxScore)), lowest);
      hn::StoreU(score, d, scores + i);
      highest = hn::Max(highest, score);
    }
    block_highest[block] = hn::ReduceMax(d, highest);
  }
}

double SumOfExponentials(const float* scores, int count, float highest) {
  const Floats d;
  // Short f32 sums, joined in f64, lose nothing on a large vocabulary.
  constexpr int kRun = 8 * kBlock;
  double total = 0;
  for (int first = 0; first < count; first += kRun) {
    Vec sum = hn::Zero(d);
    const int end = std::min(count, first + kRun);
    for (int i = first; i < end; i += hn::Lanes(d)) sum = hn::Add(sum, Mass(scores + i, highest, 1));
    total += hn::ReduceSum(d, sum);
  }
  return total;
}

void ComputeMasses(const float* scores, std::span<const int> blocks, float highest, float inverse_temperature,
                   float* masses) {
  const Floats d;
  for (const int block : blocks) {
    for (int i = block * kBlock; i < (block + 1) * kBlock; i += hn::Lanes(d)) {
      hn::StoreU(Mass(scores + i, highest, inverse_temperature), d, masses + i);
    }
  }
}

double KeptMass(const float* scores, const float* masses, std::span<const int> blocks, float floor,
                float min_mass) {
  const Floats d;
  double total = 0;
  for (const int block : blocks) {
    Vec sum = hn::Zero(d);
    for (int i = block * kBlock; i < (block + 1) * kBlock; i += hn::Lanes(d)) {
      const Vec mass = hn::LoadU(d, masses + i);
      const auto kept =
          hn::And(hn::Ge(hn::LoadU(d, scores + i), hn::Set(d, floor)), hn::Ge(mass, hn::Set(d, min_mass)));
      sum = hn::Add(sum, hn::IfThenElseZero(kept, mass));
    }
    total += hn::ReduceSum(d, sum);
  }
  return total;
}

int64_t CompiledTarget() { return HWY_TARGET; }

}  // namespace
}  // namespace turnout::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace turnout {
namespace {

HWY_EXPORT(SanitizeBlocks);
HWY_EXPORT(SumOfExponentials);
HWY_EXPORT(ComputeMasses);
HWY_EXPORT(KeptMass);
HWY_EXPORT(CompiledTarget);

float Highest(const float* values, size_t count) { return *std::max_element(values, values + count); }

// Reorders `values`.
float KthHighest(std::vector<float>& values, int k) {
  if (k > values.size()) return -kMaxScore;
  std::nth_element(values.begin(), values.begin() + (k - 1), values.end(), std::greater<>());
  return std::max(values[k - 1], -kMaxScore);
}

// Maps the bits of floats to integers in the same order, and back.
int32_t FlipIfNegative(int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }
int64_t Rank(float value) { return FlipIfNegative(BitCast<int32_t>(value)); }
float FromRank(int64_t rank) { return BitCast<float>(FlipIfNegative(static_cast<int32_t>(rank))); }

}  // namespace

std::string_view Sampler::Target() { return hwy::TargetName(HWY_DYNAMIC_DISPATCH(CompiledTarget)()); }

SampleResult Sampler::Choose(std::span<const float> logits, const Sample& sample) {
  const int tokens = static_cast<int>(logits.size());
  const int blocks = CeilDiv(tokens, kBlock);
  scores_.resize(blocks * kBlock);
  block_highest_.resize(blocks);
  // The last block, whole or not, is done apart.
  HWY_DYNAMIC_DISPATCH(SanitizeBlocks)(logits.data(), blocks - 1, scores_.data(), block_highest_.data());
  const int last = (blocks - 1) * kBlock;
  for (int i = last; i < last + kBlock; ++i) scores_[i] = i < tokens ? Sanitize(logits[i]) : kBanned;
  block_highest_.back() = Highest(&scores_[last], kBlock);

  const float highest_logit = Highest(block_highest_.data(), blocks);
  const auto log_sum = static_cast<float>(
      std::log(HWY_DYNAMIC_DISPATCH(SumOfExponentials)(scores_.data(), blocks * kBlock, highest_logit)));
  const auto logprob = [&](int32_t token) { return (Sanitize(logits[token]) - highest_logit) - log_sum; };

  SampleResult result;
  if (sample.top_logprobs > 0) result.top = TopScores(std::min(sample.top_logprobs, tokens));
  for (TokenLogprob& top : result.top) top.logprob = logprob(top.token);

  int32_t token = sample.forced_token;
  if (token < 0) {
    Adjust(sample, tokens);
    const auto best_block = std::ranges::max_element(block_highest_);
    if (*best_block == kBanned) {
      token = 0;
    } else if (sample.temperature >= kMinTemperature) {
      token = Draw(*best_block, sample);
    } else {
      const auto first = scores_.begin() + (best_block - block_highest_.begin()) * kBlock;
      token = static_cast<int32_t>(std::max_element(first, first + kBlock) - scores_.begin());
    }
  }
  // A prompt may hold a padding token, which the head's sampled rows leave out.
  result.chosen = {token, token < tokens ? logprob(token) : -kMaxScore};
  return result;
}

void Sampler::Adjust(const Sample& sample, int tokens) {
  live_blocks_.clear();
  const auto touch = [&](int token) {
    if (live_blocks_.empty() || live_blocks_.back() != token / kBlock) live_blocks_.push_back(token / kBlock);
  };
  for (const LogitAdjustment& adjustment : sample.adjustments) {
    if (adjustment.token < 0 || adjustment.token >= tokens) continue;
    float& score = scores_[adjustment.token];
    score = score > 0 ? score / adjustment.repetition : score * adjustment.repetition;
    score = adjustment.bias == kBanned ? kBanned : Sanitize(score + adjustment.bias);
    touch(adjustment.token);
  }
  for (int first = 0; !sample.allowed.empty() && first < tokens; first += 32) {
    const uint32_t word = first / 32 < sample.allowed.size() ? sample.allowed[first / 32] : 0;
    if (word == ~0U) continue;
    for (int i = 0; i < 32; ++i) scores_[first + i] = ((word >> i) & 1) != 0 ? scores_[first + i] : kBanned;
    touch(first);
  }
  for (const int block : live_blocks_) block_highest_[block] = Highest(&scores_[block * kBlock], kBlock);
}

void Sampler::FindLiveBlocks(float floor) {
  live_blocks_.clear();
  for (int block = 0; block < block_highest_.size(); ++block) {
    if (block_highest_[block] >= floor) live_blocks_.push_back(block);
  }
}

float Sampler::KthHighestScore(int k) {
  // The k best blocks hold k scores at or above this bound, so the answer is not below it.
  scratch_ = block_highest_;
  const float bound = KthHighest(scratch_, k);
  FindLiveBlocks(bound);
  scratch_.clear();
  for (const int block : live_blocks_) {
    for (int i = block * kBlock; i < (block + 1) * kBlock; ++i) {
      if (scores_[i] >= bound) scratch_.push_back(scores_[i]);
    }
  }
  return KthHighest(scratch_, k);
}

std::vector<TokenLogprob> Sampler::TopScores(int count) {
  const float floor = KthHighestScore(count);
  FindLiveBlocks(floor);
  std::vector<TokenLogprob> top;
  for (const int block : live_blocks_) {
    for (int i = block * kBlock; i < (block + 1) * kBlock; ++i) {
      if (scores_[i] >= floor) top.push_back({i, scores_[i]});
    }
  }
  std::partial_sort(top.begin(), top.begin() + count, top.end(), [](const auto& a, const auto& b) {
    return a.logprob != b.logprob ? a.logprob > b.logprob : a.token < b.token;
  });
  return {top.begin(), top.begin() + count};
}

// Bisects over the floats, dropping blocks as the lower end rises past them.
float Sampler::TopPFloor(float floor, float highest, float top_p) {
  const auto mass_from = [&](float score) {
    return HWY_DYNAMIC_DISPATCH(KeptMass)(scores_.data(), masses_.data(), live_blocks_, score, 0);
  };
  const double wanted = top_p * mass_from(floor);
  int64_t low = Rank(floor);
  int64_t high = Rank(highest);
  while (low < high) {
    const int64_t middle = std::midpoint(high, low);  // Rounds towards `high`.
    if (mass_from(FromRank(middle)) >= wanted) {
      low = middle;
      std::erase_if(live_blocks_, [&](int block) { return block_highest_[block] < FromRank(low); });
    } else {
      high = middle - 1;
    }
  }
  return FromRank(low);
}

int32_t Sampler::Draw(float highest, const Sample& sample) {
  float floor = sample.top_k > 0 ? KthHighestScore(sample.top_k) : -kMaxScore;
  FindLiveBlocks(floor);
  masses_.resize(scores_.size());
  const float inverse_temperature = std::max(1 / sample.temperature, std::numeric_limits<float>::min());
  HWY_DYNAMIC_DISPATCH(ComputeMasses)(scores_.data(), live_blocks_, highest, inverse_temperature,
                                      masses_.data());
  if (sample.top_p < 1) floor = TopPFloor(floor, highest, sample.top_p);

  const float min_mass = std::min(sample.min_p, 1.0F);
  const auto kept_mass = [&](std::span<const int> blocks) {
    return HWY_DYNAMIC_DISPATCH(KeptMass)(scores_.data(), masses_.data(), blocks, floor, min_mass);
  };
  const double target = sample.noise * kept_mass(live_blocks_);
  double running = 0;
  int32_t token = 0;
  for (const int& block : live_blocks_) {
    const double mass = kept_mass({&block, 1});
    if (running + mass <= target) {
      running += mass;
      continue;
    }
    // If rounding leaves the block's tokens just short of the target, its last kept token is the draw.
    for (int i = block * kBlock; i < (block + 1) * kBlock && running <= target; ++i) {
      if (scores_[i] < floor || masses_[i] < min_mass || masses_[i] == 0) continue;
      running += masses_[i];
      token = i;
    }
    break;
  }
  return token;
}

}  // namespace turnout
#endif
