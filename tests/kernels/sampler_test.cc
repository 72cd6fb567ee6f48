#include "kernels/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "gtest/gtest.h"

namespace turnout {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

std::vector<float> Scores(std::vector<float> scores, const Sample& sample) {
  for (const auto& [token, repetition, bias] : sample.adjustments) {
    scores[token] = (scores[token] > 0 ? scores[token] / repetition : scores[token] * repetition) + bias;
  }
  for (size_t i = 0; i < scores.size() && !sample.allowed.empty(); ++i) {
    if (((sample.allowed[i / 32] >> (i % 32)) & 1) == 0) scores[i] = -kInfinity;
  }
  return scores;
}

// The steps in the comment on `Sample`, with a full sort and in f64.
int PlainChoice(const std::vector<float>& logits, const Sample& sample) {
  const std::vector<float> scores = Scores(logits, sample);
  const auto best = std::ranges::max_element(scores);
  if (sample.temperature < kMinTemperature || *best == -kInfinity) return best - scores.begin();
  const auto mass = [&](float score) { return std::exp((double{score} - *best) / sample.temperature); };
  std::vector<float> kept = scores;
  std::ranges::sort(kept, std::greater<>());
  float floor = sample.top_k > 0 && sample.top_k <= kept.size() ? kept[sample.top_k - 1] : -kInfinity;
  double total = 0;
  for (const float score : kept) total += score >= floor ? mass(score) : 0;
  double running = 0;
  for (size_t i = 0; sample.top_p < 1 && running < sample.top_p * total; ++i)
    running += mass(floor = kept[i]);

  std::vector<double> sums;
  sums.reserve(scores.size());
  running = 0;
  for (const float score : scores) {
    sums.push_back(running += score >= floor && mass(score) >= sample.min_p ? mass(score) : 0);
  }
  return std::ranges::upper_bound(sums, sample.noise * running) - sums.begin();
}

TEST(SamplerTest, FollowsTheSpecificationOnRandomCases) {
  std::mt19937 random(1);
  const auto pick = [&]<typename T>(std::initializer_list<T> values) {
    return values.begin()[random() % values.size()];
  };
  Sampler sampler;
  for (int trial = 0; trial < 1500; ++trial) {
    SCOPED_TRACE(trial);
    std::vector<float> logits(pick({1, 7, 64, 65, 300, 1500}));
    std::normal_distribution<float> normal(pick({0.0F, -20.0F}), pick({0.5F, 4.0F}));
    const bool ties = random() % 3 == 0;
    for (float& logit : logits) logit = ties ? std::round(normal(random)) : normal(random);
    Sample sample = {.temperature = pick({0.0F, 1e-40F, 0.01F, 0.7F, 1.0F, 2.0F}),
                     .top_k = pick({0, 0, 1, 5, 40, 5000}),
                     .top_p = pick({1.0F, 1.0F, 0.9137F, 0.4271F, 1e-9F}),
                     .min_p = pick({0.0F, 0.0F, 0.05F, 1.0F}),
                     .noise = SamplingNoise(1, 0, trial),
                     .top_logprobs = pick({0, 3, kMaxTopLogprobs})};
    for (int token = static_cast<int>(random() % 100); token < logits.size(); token += 1 + random() % 100) {
      sample.adjustments.push_back({token, pick({1.0F, 1.3F}), pick({0.0F, 3.0F, -kInfinity})});
    }
    if (random() % 4 == 0) sample.allowed.resize(CeilDiv(logits.size(), 32));
    for (uint32_t& word : sample.allowed) word = pick({0U, ~0U, static_cast<uint32_t>(random())});

    const SampleResult result = sampler.Choose(logits, sample);
    ASSERT_EQ(result.chosen.token, PlainChoice(logits, sample));
    double sum = 0;
    for (const float logit : logits) sum += std::exp(double{logit});
    ASSERT_NEAR(result.chosen.logprob, logits[result.chosen.token] - std::log(sum), 1e-5);
    std::vector<int> order(logits.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int a, int b) { return logits[a] > logits[b]; });
    ASSERT_EQ(result.top.size(), std::min<size_t>(sample.top_logprobs, logits.size()));
    for (size_t i = 0; i < result.top.size(); ++i) {
      ASSERT_EQ(result.top[i].token, order[i]);
      ASSERT_NEAR(result.top[i].logprob, logits[order[i]] - std::log(sum), 1e-5);
    }
  }
}

TEST(SamplerTest, ForcedTokenIgnoresFiltersAndHasItsRawLogprob) {
  const std::vector<float> logits = {std::log(0.7F), std::log(0.2F), std::log(0.1F)};
  const SampleResult result = Sampler().Choose(
      logits, {.temperature = 1, .top_k = 1, .forced_token = 2, .adjustments = {{2, 1, -kInfinity}}});
  EXPECT_EQ(result.chosen.token, 2);
  EXPECT_NEAR(result.chosen.logprob, std::log(0.1F), 1e-6);
}

TEST(SamplerTest, LogitsThatAreNotFiniteGiveAValidTokenAndFiniteLogprobs) {
  Sampler sampler;
  for (const float bad : {NAN, kInfinity, -kInfinity}) {
    for (const int stride : {1, 3, 1000}) {
      std::vector<float> logits(200, 1);
      for (size_t i = 0; i < logits.size(); i += stride) logits[i] = bad;
      for (const float temperature : {0.0F, 1e-5F, 1.0F, kInfinity}) {
        const SampleResult result = sampler.Choose(
            logits,
            {.temperature = temperature, .top_k = 50, .top_p = 0.9F, .noise = 0.999F, .top_logprobs = 5});
        ASSERT_GE(result.chosen.token, 0);
        ASSERT_LT(result.chosen.token, logits.size());
        EXPECT_TRUE(std::isfinite(result.chosen.logprob));
        for (const TokenLogprob& top : result.top) EXPECT_TRUE(std::isfinite(top.logprob));
      }
    }
  }
}

}  // namespace
}  // namespace turnout
