// QuantizeGroup for a vector's worth of groups at once, one in each lane, which loads a model several times
// as fast. The results are the same to the bit. Included once for each instruction set.
#if defined(TURNOUT_CPU_ROUNDING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TURNOUT_CPU_ROUNDING_INL_H
#undef TURNOUT_CPU_ROUNDING_INL_H
#else
#define TURNOUT_CPU_ROUNDING_INL_H
#endif

#include <algorithm>

#include "kernels/cpu/simd.h"
#include "kernels/cpu/vectors-inl.h"
#include "kernels/formats.h"

HWY_BEFORE_NAMESPACE();
namespace turnout::cpu::HWY_NAMESPACE {

struct LaneGroups {
  HWY_ALIGN int32_t codes[kWeightGroup][kLanes];
  uint16_t scales[kLanes];
};

// The group of `source` that starts at input `first`, filled up with zeros.
inline HWY_NOINLINE HWY_FLATTEN void ReadGroup(SourceRow source, int first, float* HWY_RESTRICT values) {
  const int count = source.view != nullptr ? std::min(kWeightGroup, source.view->cols - first) : 0;
  if (count == kWeightGroup && source.view->dtype == Dtype::kBf16 && source.view->col_stride == 1) {
    uint16_t bits[kWeightGroup];
    const auto* bytes =
        static_cast<const char*>(source.view->data) + 2 * source.view->Index(source.row, first);
    hwy::Prefetch(bytes + 4 * kFetchBytes);  // A panel reads more rows at once than the processor follows.
    std::memcpy(bits, bytes, sizeof(bits));
    for (int i = 0; i < kWeightGroup; ++i) values[i] = FromBf16(bits[i]);
    return;
  }
  for (int i = 0; i < count; ++i) values[i] = source.view->At(source.row, first + i);
  std::fill(values + count, values + kWeightGroup, 0.0F);
}

HWY_INLINE F32 RoundAndClamp(F32 value, float low, float high) {
  return hn::Round(hn::Min(hn::Max(value, hn::Set(kF32, low)), hn::Set(kF32, high)));
}

HWY_INLINE F32 FitInt4Scale(const F32* values, F32 extreme) {
  constexpr int kTrials = 8;
  F32 best_cross = hn::Zero(kF32);
  F32 best_square = hn::Zero(kF32);
  for (int t = 0; t < kTrials; ++t) {
    const F32 inverse = hn::Div(hn::Set(kF32, -7.0F - 0.25F * static_cast<float>(t)), extreme);
    F32 cross = hn::Zero(kF32);
    F32 square = hn::Zero(kF32);
    for (int i = 0; i < kWeightGroup; ++i) {
      const F32 code = RoundAndClamp(hn::Mul(values[i], inverse), -8, 7);
      cross = hn::Add(cross, hn::Mul(code, values[i]));
      square = hn::Add(square, hn::Mul(code, code));
    }
    const auto better =
        hn::Or(hn::SetMask(kF32, t == 0), hn::Gt(hn::Mul(hn::Mul(cross, cross), best_square),
                                                 hn::Mul(hn::Mul(best_cross, best_cross), square)));
    best_cross = hn::IfThenElse(better, cross, best_cross);
    best_square = hn::IfThenElse(better, square, best_square);
  }
  return hn::IfThenZeroElse(hn::Lt(hn::Abs(extreme), hn::Set(kF32, 1e-30F)),
                            hn::Div(best_cross, best_square));
}

// Rounds the group that starts at input `first` in each of kLanes sources.
inline HWY_NOINLINE void QuantizeGroups(WeightFormat format, const SourceRow* sources, int first,
                                        LaneGroups& groups) {
  if (format == WeightFormat::kMxfp4) {  // Checkpoints come in this format, so there is nothing to speed up.
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto [view, row] = sources[lane];
      const QuantizedGroup group =
          view != nullptr ? QuantizeGroup(format, *view, row, first) : QuantizedGroup{};
      for (int i = 0; i < kWeightGroup; ++i) groups.codes[i][lane] = static_cast<uint8_t>(group.codes[i]);
      groups.scales[lane] = group.scale;
    }
    return;
  }
  float by_lane[kLanes][kWeightGroup];
  for (int lane = 0; lane < kLanes; ++lane) ReadGroup(sources[lane], first, by_lane[lane]);
  const I32 offsets = hn::Mul(hn::Iota(kI32, 0), hn::Set(kI32, kWeightGroup));
  F32 values[kWeightGroup];
  F32 extreme = hn::Zero(kF32);
  for (int i = 0; i < kWeightGroup; ++i) {
    values[i] = hn::GatherIndex(kF32, &by_lane[0][i], offsets);
    extreme = hn::IfThenElse(hn::Gt(hn::Abs(values[i]), hn::Abs(extreme)), values[i], extreme);
  }
  const bool int4 = format == WeightFormat::kInt4;
  HWY_ALIGN float scales[kLanes];
  hn::Store(int4 ? FitInt4Scale(values, extreme) : hn::Div(hn::Abs(extreme), hn::Set(kF32, 127)), kF32,
            scales);
  for (int lane = 0; lane < kLanes; ++lane)
    scales[lane] = FromBf16(groups.scales[lane] = ToBf16(scales[lane]));
  const F32 stored = hn::Load(kF32, scales);
  const F32 inverse =
      hn::IfThenZeroElse(hn::Lt(hn::Abs(stored), hn::Set(kF32, 1e-30F)), hn::Div(hn::Set(kF32, 1), stored));
  for (int i = 0; i < kWeightGroup; ++i) {
    const F32 code = RoundAndClamp(hn::Mul(values[i], inverse), int4 ? -8 : -127, int4 ? 7 : 127);
    hn::Store(hn::ConvertInRangeTo(kI32, code), kI32, groups.codes[i]);
  }
}

}  // namespace turnout::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
