// Vector types and small helpers that the kernels share. Included once for each instruction set.
#if defined(TURNOUT_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TURNOUT_CPU_VECTORS_INL_H
#undef TURNOUT_CPU_VECTORS_INL_H
#else
#define TURNOUT_CPU_VECTORS_INL_H
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "hwy/cache_control.h"
#include "hwy/highway.h"

// Loops over a tile must vanish, or its vectors cannot live in registers.
#define TURNOUT_UNROLL _Pragma("GCC unroll 32")

HWY_BEFORE_NAMESPACE();
namespace turnout::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kF32;
constexpr hn::ScalableTag<int32_t> kI32;
constexpr hn::ScalableTag<uint32_t> kU32;
constexpr hn::ScalableTag<int16_t> kI16;
constexpr hn::ScalableTag<int8_t> kI8;
constexpr hn::ScalableTag<uint8_t> kU8;
// As many lanes as kF32, of a narrower type.
template <typename T>
using Narrow = hn::Rebind<T, hn::ScalableTag<float>>;

using F32 = hn::Vec<hn::ScalableTag<float>>;
using I32 = hn::Vec<hn::ScalableTag<int32_t>>;
using U32 = hn::Vec<hn::ScalableTag<uint32_t>>;
using I16 = hn::Vec<hn::ScalableTag<int16_t>>;
using I8 = hn::Vec<hn::ScalableTag<int8_t>>;
using U8 = hn::Vec<hn::ScalableTag<uint8_t>>;

constexpr int kLanes = hn::MaxLanes(kF32);
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kFetchBytes = 64;  // What one prefetch brings.
constexpr bool kHasVnni = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;
constexpr float kLog2E = 1.44269504F;

// Keeps a running sum where it is. Otherwise the compiler regroups integer sums into trees, which spill.
template <typename V>
HWY_INLINE void Pin([[maybe_unused]] V& sum) {
#if HWY_ARCH_X86
  asm volatile("" : "+v"(sum.raw));
#endif
}

// The four bytes at `from` in every 32-bit lane.
template <typename D>
HWY_INLINE hn::Vec<D> BroadcastWord(D d, const void* from) {
  float word;
  std::memcpy(&word, from, sizeof(word));
  return hn::BitCast(d, hn::Set(kF32, word));
}

template <typename D>
HWY_INLINE hn::Vec<D> LoadAs(D d, const void* from) {
  return hn::BitCast(d, hn::LoadU(kU8, static_cast<const uint8_t*>(from)));
}

// The first or the second bf16 of each 32-bit lane.
HWY_INLINE F32 Bf16Half(U32 pairs, int half) {
  return hn::BitCast(kF32, half == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, hn::Set(kU32, 0xffff0000)));
}

// Within 2e-7 for x up to 127, and exactly zero below -125.
HWY_INLINE F32 Exp2(F32 x) {
  // The addition rounds x to an integer and leaves its biased exponent in the lowest bits.
  const F32 shifter = hn::Set(kF32, 0x1.8p23F + 127);
  const F32 shifted = hn::Add(x, shifter);
  const F32 fraction = hn::Sub(x, hn::Sub(shifted, shifter));
  F32 power = hn::Set(kF32, 0.00132647F);
  TURNOUT_UNROLL
  for (const float coefficient : {0.00967151F, 0.05550733F, 0.24022242F, 0.693147F, 1.0F}) {
    power = hn::MulAdd(power, fraction, hn::Set(kF32, coefficient));
  }
  const F32 whole = hn::BitCast(kF32, hn::ShiftLeft<23>(hn::BitCast(kU32, shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(kF32, -125)), hn::Mul(power, whole));
}

// Writes `count` values, an even number of vectors, as integers that fill T's range, and returns their scale.
// `sums` gets the integers' sum in each lane.
template <typename T>
HWY_INLINE float Quantize(const float* values, int count, T* codes, I32& sums) {
  constexpr float kLargestCode = hwy::LimitsMax<T>();
  const auto load = [values](int i) HWY_ATTR { return hn::LoadU(kF32, values + i); };
  F32 largest = hn::Set(kF32, 1e-30F);
  for (int i = 0; i < count; i += 2 * kLanes) {
    largest = hn::Max(largest, hn::Max(hn::Abs(load(i)), hn::Abs(load(i + kLanes))));
  }
  largest = hn::MaxOfLanes(kF32, largest);
  const F32 inverse = hn::Div(hn::Set(kF32, kLargestCode), largest);
  const hn::Rebind<T, hn::ScalableTag<int16_t>> narrow;
  sums = hn::Zero(kI32);
  for (int i = 0; i < count; i += 2 * kLanes) {
    const I32 low = hn::NearestInt(hn::Mul(load(i), inverse));
    const I32 high = hn::NearestInt(hn::Mul(load(i + kLanes), inverse));
    sums = hn::Add(sums, hn::Add(low, high));
    const I16 both = hn::OrderedDemote2To(kI16, low, high);
    if constexpr (sizeof(T) == 1) {
      hn::StoreU(hn::DemoteTo(narrow, both), narrow, codes + i);
    } else {
      hn::StoreU(both, narrow, codes + i);
    }
  }
  return hn::GetLane(largest) * (1 / kLargestCode);
}

template <typename T>
HWY_INLINE float Quantize(const float* values, int count, T* codes) {
  I32 unused;
  return Quantize(values, count, codes, unused);
}

// Calls `function` with `count`, which is from 1 to kMax, as a compile-time constant.
template <int kMax, typename Function>
HWY_INLINE void WithConstant(int count, const Function& function) {
  if constexpr (kMax > 1) {
    if (count < kMax) return WithConstant<kMax - 1>(count, function);
  }
  function(std::integral_constant<int, kMax>());
}

// Cuts `count` rows into the fewest tiles of up to kMax, evenly, since a short tile is a slow one. Calls
// `function(tile, first_row, rows)`, with `rows` a compile-time constant.
template <int kMax, typename Function>
HWY_INLINE void ForEachTile(int count, const Function& function) {
  const int tiles = (count + kMax - 1) / kMax;
  const int rows_each = tiles > 1 ? count / tiles : count;
  const int longer_tiles = count - rows_each * tiles;
  for (int tile = 0, first = 0; tile < tiles; ++tile) {
    const int rows = rows_each + (tile < longer_tiles ? 1 : 0);
    WithConstant<kMax>(rows, [&](auto constant) HWY_ATTR { function(tile, first, constant); });
    first += rows;
  }
}

}  // namespace turnout::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
