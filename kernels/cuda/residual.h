// The kernels that write the residual stream a row at a time and normalise it for what comes next.
#pragma once

#include <cstdint>

#include "kernels/cuda/packed_matrix.h"
#include "kernels/cuda/runtime.h"

namespace turnout::cuda {

inline constexpr int kMaxHidden = 8192;

struct NormParams {
  const float* weight = nullptr;
  float epsilon = 0;
};

struct ResidualRows {
  int rows = 0;
  int hidden = 0;
  float* residual = nullptr;   // [rows][hidden]
  uint16_t* normed = nullptr;  // [rows][hidden] bf16
  NormParams norm;
};

struct EmbedParams {
  ResidualRows stream;
  PackedMatrix table;
  float scale = 1;
  const int32_t* tokens = nullptr;
  const int32_t* sampled = nullptr;  // What the previous step chose.
};

struct CombineParams {
  ResidualRows stream;
  int top_k = 0;
  float scale = 1;
  const uint16_t* outputs = nullptr;    // [slot][hidden] bf16
  const int32_t* pick_slots = nullptr;  // [rows][top_k], -1 for none; null if slots are in the picks' order.
  const float* pick_weights = nullptr;  // [rows][top_k]; null if all are 1.
};

void LaunchEmbed(Stream& stream, const EmbedParams& params);
// The previous kernel must not write the picks, nor start this one before its own predecessor has ended.
void LaunchCombine(Stream& stream, const CombineParams& params);
void LaunchNorm(Stream& stream, const ResidualRows& params);

}  // namespace turnout::cuda
