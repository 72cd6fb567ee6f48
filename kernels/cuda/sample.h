// Sampling and logprobs on the device, as `Sample` describes them.
#pragma once

#include <cstdint>

#include "kernels/batch.h"
#include "kernels/cuda/runtime.h"

namespace turnout::cuda {

// Tokens that one warp summarises.
inline constexpr int kChunkTokens = 256;
inline constexpr int kMaxVocab = 2048 * kChunkTokens;

struct DeviceSample {
  float temperature = 0;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float noise = 0;
  int32_t forced_token = -1;
  int top_logprobs = 0;
  int adjustments = 0;  // Offsets into SampleParams::words.
  int adjustment_count = 0;
  int allowed = -1;
};

struct DeviceSampleResult {
  TokenLogprob chosen;
  TokenLogprob top[kMaxTopLogprobs];
};

struct alignas(16) ChunkSummary {
  float highest_logit;
  float logit_mass;  // Each mass is relative to the chunk's highest.
  float highest_score;
  float score_mass;
};

struct SampleParams {
  int count = 0;
  const DeviceSample* samples = nullptr;
  const int32_t* words = nullptr;
  int tokens = 0;
  int stride = 0;  // Of logits and scores; a multiple of kChunkTokens.
  const float* logits = nullptr;
  float* scores = nullptr;            // Scratch.
  ChunkSummary* summaries = nullptr;  // Scratch, [count][stride / kChunkTokens].
  DeviceSampleResult* results = nullptr;
  int32_t* sampled = nullptr;
};

void LaunchSample(Stream& stream, const SampleParams& params);

}  // namespace turnout::cuda
