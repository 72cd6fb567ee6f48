#include "tools/check/sampler_check.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <span>

#include "absl/status/status_macros.h"
#include "kernels/sampler.h"

namespace turnout {
namespace {

Sample RandomSample(int trial, int vocab) {
  std::mt19937 random(trial);
  const auto one_of = [&]<typename T>(std::initializer_list<T> values) {
    return values.begin()[random() % values.size()];
  };
  Sample sample = {.row = trial % 3,
                   .temperature = one_of({0.0F, 1e-6F, 0.01F, 0.7F, 1.0F, 1.0F, 2.0F, 2.0F}),
                   .top_k = one_of({0, 0, 0, 1, 5, 40, vocab / 2, vocab + 1}),
                   .top_p = one_of({1.0F, 1.0F, 1.0F, 0.95F, 0.5F, 1e-9F}),
                   .min_p = one_of({0.0F, 0.0F, 0.0F, 0.05F}),
                   .noise = SamplingNoise(0, 0, trial),
                   .forced_token = one_of({-1, -1, -1, -1, -1, -1, -1, vocab - 1}),
                   .top_logprobs = one_of({0, 1, 5, kMaxTopLogprobs})};
  if (random() % 3 == 0) {
    for (int token = random() % 4; token < vocab; token += 1 + random() % 6) {
      sample.adjustments.push_back({token, one_of({1.0F, 1.3F}), one_of({0.0F, 4.0F, -2.0F, -INFINITY})});
    }
  }
  if (random() % 4 == 0) {
    sample.allowed.resize(CeilDiv(vocab, 32));
    const bool none = random() % 4 == 0;
    for (uint32_t& word : sample.allowed) word = none ? 0 : random();
  }
  return sample;
}

// Masses round differently on each back end, so a draw or a top-p cut that lands on an edge may fall either
// way.
bool CouldChoose(Sampler& sampler, std::span<const float> logits, const Sample& sample, int token) {
  constexpr float kSlack = 2e-5F;
  for (const float top_p_change : {0.0F, -kSlack, kSlack}) {
    Sample nearby = sample;
    if (sample.top_p < 1) nearby.top_p += sample.top_p * top_p_change;
    for (int step = -16; step <= 16; ++step) {
      nearby.noise = std::clamp(sample.noise + kSlack * step / 16, 0.0F, 1 - kSlack);
      if (sampler.Choose(logits, nearby).chosen.token == token) return true;
    }
  }
  return false;
}

}  // namespace

absl::StatusOr<std::vector<CheckResult>> CheckSampler(TestLayer& layer, const CheckCase& tested) {
  Batch batch;
  layer.AddSlice(batch, 0, 0, 3);
  for (int trial = 0; trial < tested.sampler_trials; ++trial)
    batch.samples.push_back(RandomSample(trial, tested.vocab));
  ASSIGN_OR_RETURN(const std::vector<SampleResult> results, layer.Step(batch));
  ASSIGN_OR_RETURN(const std::vector<float> all_logits, layer.ReadLogits());

  CheckResult tokens = {"wrong tokens sampled"};
  CheckResult logprobs = {"logprobs", 0, 1e-4};
  Sampler sampler;
  for (size_t i = 0; i < results.size(); ++i) {
    const auto logits = std::span(all_logits).subspan(i * tested.vocab, tested.vocab);
    const SampleResult& got = results[i];
    const bool same = sampler.Choose(logits, batch.samples[i]).chosen.token == got.chosen.token;
    if (!same && !CouldChoose(sampler, logits, batch.samples[i], got.chosen.token)) {
      ++tokens.error;
      continue;
    }
    const SampleResult expected = sampler.Choose(
        logits, {.forced_token = got.chosen.token, .top_logprobs = batch.samples[i].top_logprobs});
    const auto compare = [&](const TokenLogprob& a, const TokenLogprob& b) {
      const double difference = a.token == b.token ? std::abs(a.logprob - b.logprob) : INFINITY;
      logprobs.error = std::isnan(difference) ? INFINITY : std::max(logprobs.error, difference);
    };
    compare(got.chosen, expected.chosen);
    if (got.top.size() != expected.top.size()) logprobs.error = INFINITY;
    for (size_t j = 0; j < std::min(got.top.size(), expected.top.size()); ++j)
      compare(got.top[j], expected.top[j]);
  }
  return std::vector{tokens, logprobs};
}

}  // namespace turnout
