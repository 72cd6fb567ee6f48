// Tiles of dot products in which each vector lane holds two consecutive terms of one output. They serve bf16
// weights and both halves of attention. Included once for each instruction set.
#if defined(TURNOUT_CPU_PAIR_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TURNOUT_CPU_PAIR_PRODUCTS_INL_H
#undef TURNOUT_CPU_PAIR_PRODUCTS_INL_H
#else
#define TURNOUT_CPU_PAIR_PRODUCTS_INL_H
#endif

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace turnout::cpu::HWY_NAMESPACE {

// In each of these types, `Encode` turns whole vectors of floats into factors and returns their scale, and
// `Accumulate` adds factors `at` and `at + 1` of each row, times kVectors vectors of stored pairs, to a tile.

struct Bf16Pairs {
  using Stored = uint16_t;
  using Sum = F32;
  using Factor = std::conditional_t<HWY_NATIVE_DOT_BF16, hwy::bfloat16_t, float>;

  static HWY_INLINE Sum Zero() { return hn::Zero(kF32); }
  static HWY_INLINE F32 ToFloat(Sum sum) { return sum; }

  static HWY_INLINE float Encode(const float* values, int count, Factor* factors) {
#if HWY_NATIVE_DOT_BF16
    for (int i = 0; i < count; i += kLanes) {
      hn::StoreU(hn::DemoteTo(Narrow<Factor>(), hn::LoadU(kF32, values + i)), Narrow<Factor>(), factors + i);
    }
#else
    std::memcpy(factors, values, count * sizeof(float));
#endif
    return 1;
  }

  template <int kRows, int kVectors>
  static HWY_INLINE void Accumulate(const Factor* const (&rows)[kRows], int64_t at, const Stored* stored,
                                    Sum (&sums)[kRows][kVectors]) {
#if HWY_NATIVE_DOT_BF16
    const hn::ScalableTag<Factor> bf16;
    F32 unused = Zero();
    TURNOUT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto factors = BroadcastWord(bf16, rows[r] + at);
      TURNOUT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto pairs = LoadAs(bf16, stored + 2 * kLanes * v);
        sums[r][v] = hn::ReorderWidenMulAccumulate(kF32, factors, pairs, sums[r][v], unused);
      }
    }
#else
    TURNOUT_UNROLL
    for (int half = 0; half < 2; ++half) {
      F32 terms[kVectors];
      TURNOUT_UNROLL
      for (int v = 0; v < kVectors; ++v) terms[v] = Bf16Half(LoadAs(kU32, stored + 2 * kLanes * v), half);
      TURNOUT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const F32 factor = hn::Set(kF32, rows[r][at + half]);
        TURNOUT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = hn::MulAdd(factor, terms[v], sums[r][v]);
          Pin(sums[r][v]);
        }
      }
    }
#endif
  }
};

// Factors of 16 bits lose next to nothing, and multiply twice as fast as floats.
struct Int8Pairs {
  using Stored = int8_t;
  using Sum = I32;
  using Factor = int16_t;

  static HWY_INLINE Sum Zero() { return hn::Zero(kI32); }
  static HWY_INLINE F32 ToFloat(Sum sum) { return hn::ConvertTo(kF32, sum); }

  static HWY_INLINE float Encode(const float* values, int count, Factor* factors) {
    return Quantize(values, count, factors);
  }

  template <int kRows, int kVectors>
  static HWY_INLINE void Accumulate(const Factor* const (&rows)[kRows], int64_t at, const Stored* stored,
                                    Sum (&sums)[kRows][kVectors]) {
    const hn::Rebind<Stored, hn::ScalableTag<int16_t>> bytes;
    I16 pairs[kVectors];
    TURNOUT_UNROLL
    for (int v = 0; v < kVectors; ++v)
      pairs[v] = hn::PromoteTo(kI16, hn::LoadU(bytes, stored + 2 * kLanes * v));
    TURNOUT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const I16 factors = BroadcastWord(kI16, rows[r] + at);
      TURNOUT_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kHasVnni) {
          I32 unused = Zero();
          sums[r][v] = hn::ReorderWidenMulAccumulate(kI32, factors, pairs[v], sums[r][v], unused);
        } else {
          sums[r][v] = hn::Add(sums[r][v], hn::WidenMulPairwiseAdd(kI32, factors, pairs[v]));
        }
        Pin(sums[r][v]);
      }
    }
  }
};

// Calls `function(row, vector)` for each vector of a tile.
template <int kRows, int kVectors, typename Function>
HWY_INLINE void ForTile(const Function& function) {
  TURNOUT_UNROLL
  for (int r = 0; r < kRows; ++r) {
    TURNOUT_UNROLL
    for (int v = 0; v < kVectors; ++v) function(r, v);
  }
}

}  // namespace turnout::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
