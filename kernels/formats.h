// The weight and KV formats, and the rounding to them that all back ends share.
#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>

#include "kernels/numerics.h"
#include "kernels/tensor.h"

namespace turnout {

enum class WeightFormat {
  kBf16,   // The reference back end keeps f16 and f32 sources unrounded.
  kInt8,   // Codes -127..127 times a bf16 scale for each group.
  kInt4,   // Codes -8..7 times a bf16 scale, of either sign, for each group.
  kMxfp4,  // E2M1 codes times a power of two for each group. An MXFP4 source is kept as it is.
};

enum class KvFormat {
  kBf16,  // The reference back end keeps f32.
  kInt8,  // Codes -127..127 times an f32 scale (largest magnitude / 127) for each token and head.
};

constexpr std::string_view Name(WeightFormat format) {
  constexpr std::string_view kNames[] = {"bf16", "int8", "int4", "mxfp4"};
  return kNames[static_cast<int>(format)];
}

constexpr std::string_view Name(KvFormat format) { return format == KvFormat::kInt8 ? "int8" : "bf16"; }

// Scales included.
constexpr double BitsPerWeight(WeightFormat format) {
  constexpr double kBits[] = {16, 8.5, 4.5, 4.25};
  return kBits[static_cast<int>(format)];
}

// Consecutive weights of a row that share a scale. A row's last group is filled up with zeros.
inline constexpr int kWeightGroup = kMxfp4Group;

struct QuantizedGroup {
  int8_t codes[kWeightGroup];
  uint16_t scale;  // bf16 bits; for kMxfp4, the exponent byte.

  TURNOUT_HOST_DEVICE float Value(WeightFormat format, int i) const {
    return format == WeightFormat::kMxfp4 ? Mxfp4Value(codes[i], scale)
                                          : static_cast<float>(codes[i]) * FromBf16(scale);
  }
};

namespace formats_internal {

// The value of largest magnitude, with its sign.
TURNOUT_HOST_DEVICE float Extreme(const float* values) {
  float extreme = 0;
  for (int i = 0; i < kWeightGroup; ++i) extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
  return extreme;
}

TURNOUT_HOST_DEVICE float RoundAndClamp(float value, float low, float high) {
  value = value > low ? value : low;
  value = value < high ? value : high;
  return (value + 0x1.8p23F) - 0x1.8p23F;  // Rounds to even without a library call, so loops vectorise.
}

TURNOUT_HOST_DEVICE QuantizedGroup RoundWithScale(const float* values, float scale, float low, float high) {
  QuantizedGroup group;
  group.scale = ToBf16(scale);
  const float stored = FromBf16(group.scale);
  const float inverse = fabsf(stored) < 1e-30F ? 0 : 1 / stored;
  for (int i = 0; i < kWeightGroup; ++i) {
    group.codes[i] = static_cast<int8_t>(RoundAndClamp(values[i] * inverse, low, high));
  }
  return group;
}

// Tries several places for the extreme value, fits each rounding's scale by least squares and keeps the best.
TURNOUT_HOST_DEVICE QuantizedGroup RoundToInt4(const float* values) {
  constexpr int kTrials = 8;
  const float extreme = Extreme(values);
  if (fabsf(extreme) < 1e-30F) return RoundWithScale(values, 0, -8, 7);
  float inverse[kTrials];
  float cross[kTrials] = {};
  float square[kTrials] = {};
  for (int t = 0; t < kTrials; ++t) inverse[t] = (-7.0F - 0.25F * static_cast<float>(t)) / extreme;
  for (int i = 0; i < kWeightGroup; ++i) {
    for (int t = 0; t < kTrials; ++t) {
      const float code = RoundAndClamp(values[i] * inverse[t], -8, 7);
      cross[t] += code * values[i];
      square[t] += code * code;
    }
  }
  int best = 0;
  for (int t = 1; t < kTrials; ++t) {
    if (cross[t] * cross[t] * square[best] > cross[best] * cross[best] * square[t]) best = t;
  }
  return RoundWithScale(values, cross[best] / square[best], -8, 7);
}

TURNOUT_HOST_DEVICE QuantizedGroup RoundToMxfp4(const float* values) {
  // The largest code is 1.5 * 2^2, so the group's exponent is two below the extreme value's.
  const int exponent = static_cast<int>((BitCast<uint32_t>(Extreme(values)) >> 23) & 255) - 2;
  QuantizedGroup group;
  group.scale = exponent < 1 ? 1 : exponent;
  const float inverse = BitCast<float>(static_cast<uint32_t>(254 - group.scale) << 23);
  for (int i = 0; i < kWeightGroup; ++i) {
    const float x = fabsf(values[i]) * inverse;
    const int code =
        (x > 0.25F) + (x >= 0.75F) + (x > 1.25F) + (x >= 1.75F) + (x > 2.5F) + (x >= 3.5F) + (x > 5);
    group.codes[i] = static_cast<int8_t>(code + (values[i] < 0 ? 8 : 0));
  }
  return group;
}

}  // namespace formats_internal

// Rounds kWeightGroup values to a format other than kBf16.
TURNOUT_HOST_DEVICE QuantizedGroup QuantizeGroup(WeightFormat format, const float* values) {
  namespace internal = formats_internal;
  if (format == WeightFormat::kInt4) return internal::RoundToInt4(values);
  if (format == WeightFormat::kMxfp4) return internal::RoundToMxfp4(values);
  return internal::RoundWithScale(values, fabsf(internal::Extreme(values)) / 127, -127, 127);
}

// The group of `view` that starts at (row, col), in a format other than kBf16.
TURNOUT_HOST_DEVICE QuantizedGroup QuantizeGroup(WeightFormat format, const TensorView& view, int row,
                                                 int col) {
  if (format == WeightFormat::kMxfp4 && view.dtype == Dtype::kMxfp4 && col < view.cols) {
    const int64_t index = view.Index(row, col);
    QuantizedGroup group;
    for (int i = 0; i < kWeightGroup; ++i) group.codes[i] = static_cast<int8_t>(view.Mxfp4Code(index + i));
    group.scale = view.exponents[index / kMxfp4Group];
    return group;
  }
  float values[kWeightGroup];
  for (int i = 0; i < kWeightGroup; ++i) values[i] = col + i < view.cols ? view.At(row, col + i) : 0;
  return QuantizeGroup(format, values);
}

}  // namespace turnout
